"""JAX arrays and PRNG keys. They are immutable, so a restore makes new ones with the template's sharding."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np

from warmstart.core import dtype as dtypes
from warmstart.core.bases import Sharded, part_of
from warmstart.core.dtype import DType
from warmstart.core.storage import host_storage
from warmstart.core.tensor import Box, Shape, Tensor, Traits, dense
from warmstart.core.tree import Node, Opaque
from warmstart.core.values import PRNG_KEY
from warmstart.errors import UnsupportedError, warn
from warmstart.frameworks.arrays import Adapter, Filling, Memo
from warmstart.frameworks.numpy import view_of


def _is_key(value: Any) -> bool:
    return bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


def own_key_bytes(value: Any) -> bytes | None:
    """Give None unless the value is a key, of either style, that is on this host alone. A mere shape has no bytes."""
    if not isinstance(value, (jax.Array, jax.ShapeDtypeStruct)) or ADAPTER.mesh_of(value, {}) is not None:
        return None
    if not _is_key(value) and (value.dtype, value.shape) != (np.uint32, (2,)):
        return None
    if isinstance(value, jax.ShapeDtypeStruct) or value.is_deleted():
        return b""
    return np.asarray(jax.random.key_data(value) if _is_key(value) else value).tobytes()


def _box(index: Any, shape: Shape) -> tuple[Shape, Shape]:
    spans = [range(size)[part] for size, part in zip(shape, (*index, *[slice(None)] * len(shape)))]
    return tuple(span.start for span in spans), tuple(map(len, spans))


@functools.lru_cache(maxsize=1024)
def _is_dealt_evenly(sharding: Any, shape: Shape) -> bool:
    """Tell whether any two processes hold the same boxes or none in common. Only then can replicas take turns."""
    hands: dict[int, set[tuple[Shape, Shape]]] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        hands.setdefault(device.process_index, set()).add(_box(index, shape))
    distinct = set(map(frozenset, hands.values()))
    return sum(map(len, distinct)) == len(frozenset().union(*distinct))


def _host_device() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves it out
        return None


def _typed_as(array: Any, traits: Traits) -> Any:
    """Make an array weakly typed again if it was. Or a learning rate would turn bfloat16 weights into float32."""
    if not traits.weak_type or (weak := jax.numpy.asarray(array.dtype.type().item())).dtype != array.dtype:
        return array
    weaken: Any = functools.partial(jax.lax.full_like, weak)  # the one public call that passes weakness on
    for _ in array.shape:
        weaken = jax.vmap(weaken)
    return jax.device_put(weaken(array), array.sharding) if array.committed else weaken(array)


def decode_key(node: Opaque) -> Any:
    data = node.state["data"]
    return jax.random.wrap_key_data(data, impl=node.state["impl"]) if isinstance(data, jax.Array) else node


class _JaxAdapter(Adapter):
    def capture(self, value: Any, memo: Memo) -> Tensor | Opaque:
        if isinstance(value, jax.ShapeDtypeStruct):
            raise UnsupportedError("is only a shape and a dtype. Save the array itself")
        if value.is_deleted():
            raise UnsupportedError("is a JAX array that has been donated or deleted. Assign the new state first")
        if _is_key(value):
            return Opaque(PRNG_KEY, state={"impl": str(jax.random.key_impl(value)), "data": jax.random.key_data(value)})
        traits = Traits("jax", next(iter(value.devices())).platform, weak_type=value.weak_type)
        here = value.addressable_shards
        is_all_here = value.is_fully_addressable or (value.is_fully_replicated and bool(here))
        if not is_all_here and not _is_dealt_evenly(value.sharding, value.shape):
            here = [shard for shard in here if shard.replica_id == 0]
        shards = {_box(shard.index, value.shape): shard.data for shard in here}
        boxes = [Box(starts, sizes) for starts, sizes in sorted(shards) if is_all_here or 0 not in sizes]
        pieces = [view_of(np.asarray(shards[box]), traits) for box in boxes]
        if is_all_here and len(pieces) == 1:
            return pieces[0]
        ranks = None if is_all_here else tuple(sorted({device.process_index for device in value.sharding.device_set}))
        sharded = Sharded(value.nbytes, boxes, pieces.__getitem__, ranks=ranks)
        whole = dense(sharded, *self.describe(value))
        whole.traits = traits
        return whole

    def describe(self, value: Any) -> tuple[DType, Shape]:
        data = jax.eval_shape(jax.random.key_data, value) if _is_key(value) else value
        return dtypes.from_numpy(np.dtype(data.dtype)), tuple(data.shape)

    def fill(self, value: Any, src: Tensor, memo: Memo) -> Filling:
        """Read each distinct shard once, into memory that a CPU device takes without a copy."""
        sharding = value.sharding if getattr(value, "committed", True) else None
        indexes = {None: ()} if sharding is None else sharding.addressable_devices_indices_map(value.shape)
        boxes = {device: _box(index, src.shape) for device, index in indexes.items()}
        parts = {box: part_of(src, *box) for box in boxes.values()}
        hosts = {box: dense(host_storage(part.nbytes), part.dtype, part.shape) for box, part in parts.items()}

        def assemble() -> Any:
            shards, taken = [], set()
            for device, box in boxes.items():
                host = hosts[box].numpy()
                place = sharding and jax.sharding.SingleDeviceSharding(device, memory_kind=sharding.memory_kind)
                shard = jax.device_put(host.copy() if box in taken else host, place)
                taken.add(box)
                shards.append(jax.random.wrap_key_data(shard, impl=value.dtype._impl) if _is_key(value) else shard)
            if sharding is None:
                return _typed_as(shards[0], src.traits)
            typed = {} if shards else {"dtype": value.dtype}  # this process has no device of the array's mesh
            whole = jax.make_array_from_single_device_arrays(value.shape, sharding, shards, **typed)
            return _typed_as(whole, src.traits)

        return [(parts[box], host) for box, host in hosts.items()], assemble

    def dense_part(self, value: Any, node: Node) -> Node:
        if type(node) is not Opaque or node.type_name != PRNG_KEY or type(node.state) is not dict:
            return node
        # Two kinds of key can have data of one shape, and draw other numbers from it.
        is_other_kind = _is_key(value) and node.state.get("impl") != value.dtype._impl.name
        return Opaque(f"a key of {node.state.get('impl')}") if is_other_kind else node.state.get("data")

    def locate(self, value: Any, src: Tensor, memo: Memo) -> None:
        return None

    def defect(self, value: Any) -> str | None:
        is_abstract = isinstance(getattr(getattr(value, "sharding", None), "mesh", None), jax.sharding.AbstractMesh)
        return "has an abstract mesh, with no devices. Give its sharding the real one" if is_abstract else None

    def mesh_of(self, value: Any, memo: Memo) -> tuple[int, ...] | None:
        sharding = getattr(value, "sharding", None)
        if sharding is None or self.defect(value) or sharding.is_fully_addressable:
            return None
        return tuple(sorted({device.process_index for device in sharding.device_set}))

    def blank_like(self, value: Any) -> Any:
        return value  # `fill` makes a new array in any case

    def duplicate(self, value: Any) -> Any:
        return value

    def accepts(self, dtype: DType) -> bool:
        kind = dtypes.to_numpy(dtype)
        if dtype.descr is not None or kind.name != dtype.name:
            return False
        if jax.dtypes.canonicalize_dtype(kind) != kind:
            warn(f"JAX would round {dtype}, so such tensors come back as NumPy arrays. Enable jax_enable_x64.")
            return False
        return True

    def wrap(self, view: Tensor, memo: Memo) -> Any:
        # JAX may adopt the memory, and later overwrite it if the array is donated: no two may share any.
        host, first = view.numpy(), view.base not in memo
        memo[view.base] = True
        # On the CPU, but not committed to it: one such step counter would pull a whole jitted step off the GPU.
        with jax.default_device(_host_device()):
            return _typed_as(jax.device_put(host if first else host.copy()), view.traits)


ADAPTER = _JaxAdapter()
