"""The commands and their options."""

import sys
from typing import Annotated

import typer

import warmstart as ws
from warmstart.cli import diff as differences
from warmstart.cli import inspect as inspection
from warmstart.cli import output, runs

app = typer.Typer(
    help="Look into, check, compare and convert checkpoints, without running their code.\n\n"
    "Exit status: 0 for success, 1 for damaged or different, 2 for usage or unreadable input.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Source = Annotated[str, typer.Argument(help="A file, a folder, a URL such as s3://bucket/key, or - for stdin.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _version(asked: bool) -> None:
    if asked:
        print(f"warmstart {ws.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def inspect(
    path: Source,
    stats: Annotated[bool, typer.Option("--stats", help="Read the data: min, max, mean, NaNs and infinities.")] = False,
    as_json: Json = False,
) -> None:
    """Show a checkpoint's tensors, ties and totals. For a run, show its newest step."""
    with output.reporting(as_json):
        if runs.folders(path) and (steps := ws.Run(path).steps()):
            path = ws.Run(path).path(steps[-1])
        with ws.open(output.source(path)) as checkpoint:
            found = inspection.report(checkpoint, stats)
        output.emit(found) if as_json else inspection.show(path, found)


@app.command()
def verify(path: Source, as_json: Json = False) -> None:
    """Read every byte against its checksum. For a run, check every step."""
    with output.reporting(as_json):
        if runs.folders(path):
            _list_steps(path, False, as_json)
        with ws.open(output.source(path)) as checkpoint:
            runs.verify(checkpoint, "verifying")
        if as_json:
            output.emit({"ok": True, "format": checkpoint.format, "checksummed": checkpoint.checksummed})
        elif checkpoint.checksummed:
            output.say(f"{path}: ok, {len(checkpoint.tensors):,} tensors match their checksums")
        else:
            output.say(
                f"{path}: whole and readable, but this {checkpoint.format} checkpoint has no checksums to check, "
                "so changed values would go unnoticed"
            )


@app.command()
def diff(
    first: Source,
    second: Source,
    atol: Annotated[float, typer.Option(min=0, help="Absolute tolerance.")] = 0.0,
    rtol: Annotated[float, typer.Option(min=0, help="Tolerance relative to the second's values.")] = 0.0,
    as_json: Json = False,
) -> None:
    """Compare two checkpoints of any formats: names, shapes, dtypes and values."""
    with output.reporting(as_json):
        with ws.open(output.source(first)) as a, ws.open(output.source(second)) as b:
            found = differences.report(a, b, atol, rtol)
        output.emit(found) if as_json else differences.show(first, second, found)
    raise typer.Exit(0 if found["same"] else output.DIFFERENT)


@app.command()
def convert(
    source: Source,
    target: Annotated[str, typer.Argument(help="Where to write, or - for stdout.")],
    format: Annotated[
        str | None, typer.Option(help="warmstart, safetensors, torch or npz. Default: by suffix.")
    ] = None,
    at: Annotated[str | None, typer.Option(help="Take only this branch, such as model.")] = None,
    select: Annotated[list[str] | None, typer.Option(help="Keep the names that match this glob. Repeatable.")] = None,
    dtype: Annotated[str | None, typer.Option(help="Round floating tensors to this, such as bfloat16.")] = None,
    compress: Annotated[bool, typer.Option("--compress", help="Compress losslessly.")] = False,
    shard_bytes: Annotated[int | None, typer.Option(min=1, help="Write a folder of shards of this size.")] = None,
    as_json: Json = False,
) -> None:
    """Stream a checkpoint into another format."""
    with output.reporting(as_json and target != "-") as warnings:
        with output.progress("converting") as advance:
            ws.convert(
                output.source(source),
                sys.stdout.buffer if target == "-" else target,
                format=format,
                at=at,
                select=select or None,
                dtype=dtype,
                compress=compress,
                shard_bytes=shard_bytes,
                progress=advance,
            )
        if target != "-":
            output.emit({"ok": True, "target": target, "warnings": warnings}) if as_json else output.say(
                f"wrote {target}"
            )


@app.command()
def ls(
    path: Annotated[str, typer.Argument(help="A run's folder or URL.")],
    quick: Annotated[bool, typer.Option("--quick", help="Read the indexes alone, and not the data.")] = False,
    as_json: Json = False,
) -> None:
    """List a run's steps with time, size, new bytes, health and metrics."""
    with output.reporting(as_json):
        if not runs.folders(path):
            raise ws.FormatError(f"{path} is not a run: it has no step folders. For one checkpoint, use inspect.")
        _list_steps(path, quick, as_json)


def _list_steps(path: str, quick: bool, as_json: bool) -> None:
    rows = runs.report(path, quick=quick)
    output.emit({"ok": not runs.exit_code(rows), "steps": rows}) if as_json else runs.show(rows)
    raise typer.Exit(runs.exit_code(rows))


def main() -> None:
    app(prog_name="warmstart")
