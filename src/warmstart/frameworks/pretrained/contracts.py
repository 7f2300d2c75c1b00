"""What we ask of a library that has `save_pretrained`."""

from __future__ import annotations

import abc
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from warmstart.core.model_record import Config, ModelRecord, Weights

if TYPE_CHECKING:
    from warmstart.frameworks.torch.tracing import Trace


class Library(abc.ABC):
    """*Live* names are those of a model's state_dict, and *stored* names those of the library's files."""

    @abc.abstractmethod
    def describe(self, model: Any) -> ModelRecord: ...

    @abc.abstractmethod
    def settings_of(self, model: Any) -> object:
        """Give what the description depends on, in a form that is quick to copy and to compare."""

    @abc.abstractmethod
    def class_names(self, config: Config) -> Iterator[str]:
        """Yield the library's classes that a config may be of, the one that it names first."""

    @abc.abstractmethod
    def build(self, class_name: str, config: Config) -> Any:
        """Make a model of one of the library's own classes from a file's config, or None if it has no such class."""

    @abc.abstractmethod
    def build_again(self, model: Any) -> Any:
        """Make another of a live model."""

    @abc.abstractmethod
    def as_live(
        self, model: Any, live: Mapping[str, Any], weights: Weights, trace: Trace, *, has_prefix: bool
    ) -> Weights:
        """Give a file's weights under the live names. Those that get none stay as they are.

        Unless the file `has_prefix` right, it may be of the model without its head, or the other way round.
        """

    def as_stored(self, model: Any, record: ModelRecord, weights: Weights, trace: Trace) -> list[Weights]:
        """Give the weights under their stored names, in the groups that the library never puts in different shards."""
        return [{name: tensor} for name, tensor in weights.items()]

    @abc.abstractmethod
    def leftovers(self, model: Any, names: Collection[str]) -> set[str]:
        """Of names that the model does not have, give those that its class declares harmless."""

    def unstored(self, model: Any, names: Collection[str]) -> set[str]:
        """Of the model's names, give those that its class makes by itself, and so needs in no file."""
        return set()

    def initialise(self, model: Any, part: Any) -> None:  # noqa: B027
        """Give values to the parameters on meta of a submodule that is not stored."""

    def untied(self, class_name: str, config: Config) -> Config:
        """Give the config for a model whose embeddings are no longer tied."""
        return config
