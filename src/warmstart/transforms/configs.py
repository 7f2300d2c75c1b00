"""Shows a pickled config as what it holds, which is how our own files store one."""

from __future__ import annotations

from warmstart.core.tensor import Tensor
from warmstart.core.tree import BRANCHES, CYCLE, Node, Opaque, is_mapping, is_sequence, like


def with_plain_configs(node: Node) -> Node:
    """Return the tree without the inner workings of OmegaConf, pydantic and subclasses of dict."""
    if is_mapping(node):
        return like(
            node, {key: item if type(item) is Tensor else with_plain_configs(item) for key, item in node.items()}
        )
    if is_sequence(node):
        return like(node, [with_plain_configs(item) if type(item) in BRANCHES else item for item in node])
    if type(node) is not Opaque:
        return node
    node = _plain(node)
    args = tuple(map(with_plain_configs, node.args))
    return Opaque(node.type_name, args, with_plain_configs(node.state), with_plain_configs(node.items))


def _plain(node: Opaque) -> Opaque:
    state = node.state if type(node.state) is dict else {}
    if node.type_name.startswith("omegaconf.") and type(state.get("_content")) in (dict, list):
        return Opaque(node.type_name, items=_omegaconf_value(node))
    if "__pydantic_fields_set__" in state:
        places = [state.get(name) for name in ("__dict__", "__pydantic_extra__", "__pydantic_private__")]
        fields = {key: item for place in places if type(place) is dict for key, item in place.items()}
        return Opaque(node.type_name, state=fields)
    is_mirror = node.state is None or node.state == Opaque(CYCLE) or bool(state)
    if type(node.items) is dict and is_mirror and state.keys() <= node.items.keys():
        return Opaque(node.type_name, items=node.items)
    return node


def _omegaconf_value(node: Node) -> Node:
    if type(node) is not Opaque or not node.type_name.startswith("omegaconf.") or type(node.state) is not dict:
        return node
    content = node.state.get("_content", node.state.get("_val", node))
    if type(content) is dict:
        return {key: _omegaconf_value(item) for key, item in content.items()}
    return [_omegaconf_value(item) for item in content] if type(content) is list else content
