"""`warmstart export`, `warmstart convert` and `warmstart average`."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any

import warmstart as ws
from warmstart.cli import options, output
from warmstart.cli import sources as series

_TARGET = "a file, a folder/ or - for stdout"
_AS_THEY_ARE = ("format", "at", "select", "exclude", "dtype", "keep_wrappers", "compress", "shard_bytes")


def _add_writing(parser: argparse.ArgumentParser) -> None:
    options.add_narrowing(parser)
    option = parser.add_argument
    option(
        "--rename", type=options.pair, action="append", metavar="OLD=NEW", help="rename a name or branch; repeatable"
    )
    option("--metadata", type=options.pair, action="append", metavar="KEY=TEXT", help="add metadata; repeatable")
    option("--format", help="warmstart, safetensors, torch or npz; by default the suffix chooses")
    option("--dtype", help="round floating tensors to this, such as bfloat16")
    option("--keep-wrappers", action="store_true", help="keep names such as _orig_mod. and DDP's module.")
    option("--compress", action="store_true", help="compress losslessly")
    option(
        "--shard-bytes", type=options.size, metavar="SIZE", help="write a folder of shards of this size, such as 5GB"
    )


def _keywords(args: argparse.Namespace) -> dict[str, Any]:
    if args.target == "-" and sys.stdout.isatty():
        raise ValueError("a checkpoint is binary, and is not written to a terminal. Name a file, or use a pipe.")
    return {
        "target": sys.stdout.buffer if args.target == "-" else args.target,
        "rename": options.mapping(args.rename, "--rename"),
        "metadata": options.mapping(args.metadata, "--metadata"),
        **{name: getattr(args, name) for name in _AS_THEY_ARE},
    }


def _conclude(args: argparse.Namespace, facts: dict[str, object], words: str) -> int:
    target = output.shown(args.target)
    if args.target != "-":
        report = {"ok": True, **facts, "target": target, "warnings": args.warnings}
        output.emit(report) if args.json else output.say(f"wrote {target} from {words}")
    return 0


def _convert(args: argparse.Namespace) -> int:
    """Stream a checkpoint, or a part of it, into another format. For a run, take its newest step."""
    source = series.chosen(args.source, args)
    with output.progress("converting") as advance:
        ws.convert(output.source(source), progress=advance, **_keywords(args))
    return _conclude(args, {"source": output.shown(source)}, output.shown(source))


def _convert_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help=options.SOURCE)
    parser.add_argument("target", help=_TARGET)
    series.add_choice(parser)
    _add_writing(parser)


def _export(args: argparse.Namespace) -> int:
    """Write a model's folder, as its save_pretrained would. For a run, take its newest step."""
    if args.target == "-":
        raise ValueError("export writes a folder. For one stream, use convert.")
    source = series.chosen(args.source, args)
    keywords = {name: getattr(args, name) for name in ("at", "base", "merge", "dtype", "shard_bytes")}
    keywords.update(exclude=args.exclude or (), metadata=options.mapping(args.metadata, "--metadata"))
    with output.progress("exporting") as advance:
        ws.export(output.source(source), args.target, progress=advance, **keywords)
    return _conclude(args, {"source": output.shown(source)}, output.shown(source))


def _export_options(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("source", help=options.SOURCE)
    option("target", help="a folder, or the URL of one")
    series.add_choice(parser)
    option("--base", metavar="MODEL", help="the model that it started from, for the tokenizer and a missing config")
    option("--merge", action="store_true", help="fold the adapter into the weights beneath it")
    option("--dtype", help="round the weights to this, such as bfloat16")
    option("--at", metavar="BRANCH", help="the model to take, if there are several")
    option("--exclude", action="append", metavar="GLOB", help="leave out names that are no part of the model")
    option("--metadata", type=options.pair, action="append", metavar="KEY=TEXT", help="add metadata; repeatable")
    option("--shard-bytes", type=options.size, metavar="SIZE", help="the largest size of a file, such as 5GB")


def _average(args: argparse.Namespace) -> int:
    """Write the mean of several checkpoints, or of a run's last steps. Counters, integers and other values come from
    the last."""
    sources = _sources_of(args.sources, args.last)
    _check_target(args)
    with output.progress("averaging") as advance:
        ws.average([output.source(each) for each in sources], weights=args.weights, progress=advance, **_keywords(args))
    shown = [output.shown(source) for source in sources]
    return _conclude(args, {"sources": shown}, f"the mean of {', '.join(shown)}")


def _sources_of(paths: list[str], last: int | None) -> list[str]:
    if last is None:
        if len(paths) == 1:  # more likely a forgotten target, which would overwrite a source, than a mean of one
            raise ValueError(
                "name two or more sources and then the target, or one run with --last N. Nothing was written."
            )
        return [series.chosen(path) for path in paths]
    if len(paths) > 1:
        raise ValueError("--last takes one run, and then the target. Nothing was written.")
    steps = series.steps_of(paths[0])
    if len(steps) < last:
        raise ValueError(f"{output.shown(paths[0])} has {output.counted(len(steps), 'step')}, and not {last}.")
    return [series.path_of(paths[0], each.entry) for each in steps[-last:]]


def _check_target(args: argparse.Namespace) -> None:
    """`warmstart average run/step-*` must not replace the last step with the mean of the others."""
    if args.last and os.path.realpath(args.target) == os.path.realpath(args.sources[0]):
        raise ValueError("the target is the run itself. Name another file or folder. Nothing was written.")
    if not args.last and not args.weights and os.path.exists(args.target) and not _is_empty_folder(args.target):
        raise ValueError(
            f"the target {args.target} exists, and may have been meant as a source. Put a new name last. "
            "Nothing was written."
        )


def _is_empty_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.listdir(path)


def _weights(text: str) -> list[float]:
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"write numbers with commas between, such as 3,1, not {text!r}") from None


def _average_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="source", help="checkpoints of any formats, or a run")
    parser.add_argument("target", help=_TARGET)
    parser.add_argument("--last", type=options.count, metavar="N", help="take the newest N steps of one run")
    parser.add_argument("--weights", type=_weights, metavar="A,B", help="a number for each source, oldest first")
    _add_writing(parser)


EXPORT = options.Command(
    "export",
    _export,
    _export_options,
    ["runs/demo release/ --dtype bfloat16 --base hf://org/model", "adapter/ merged/ --merge --base base/"],
)
CONVERT = options.Command(
    "convert",
    _convert,
    _convert_options,
    [
        "runs/demo weights.safetensors --at model --dtype bfloat16",
        "old.pt new.safetensors --exclude optim --rename net=model",
        "in.safetensors out.safetensors --metadata license=mit",
    ],
)
AVERAGE = options.Command(
    "average",
    _average,
    _average_options,
    ["runs/demo --last 5 mean/ --at model", "a.pt b.pt soup.safetensors --weights 3,1"],
)
