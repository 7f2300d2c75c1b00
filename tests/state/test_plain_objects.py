"""Objects that nobody registered are saved as their attributes, and filled in place."""

import collections
import copy
import dataclasses
import functools
import logging
import random
import socket
import sys
import tempfile
import threading
import types

import numpy as np
import pytest
import torch
from support import assert_same
from support.restoring import layers, refusal, step, suggested

import warmstart as ws

pytestmark = pytest.mark.filterwarnings("error:warmstart")


@pytest.fixture(autouse=True)
def nothing_registered(monkeypatch):
    for table in ("ENCODERS", "DECODERS", "_registered"):
        monkeypatch.setattr(f"warmstart.frameworks.classes.{table}", {})


class Bag:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Experience:
    def __init__(self, seen, reward):
        self.seen, self.reward = seen, reward


class SlottedExperience:
    __slots__ = ("reward", "seen")
    __init__ = Experience.__init__


NamedExperience = collections.namedtuple("NamedExperience", "seen reward")


@dataclasses.dataclass(frozen=True)
class FrozenExperience:
    seen: np.ndarray
    reward: float


ITEMS = {
    "tuple": lambda *parts: parts,
    "dict": lambda seen, reward: {"seen": seen, "reward": reward},
    "named tuple": NamedExperience,
    "dataclass": FrozenExperience,
    "object": Experience,
    "slots": SlottedExperience,
}


def pair_of(item):
    if isinstance(item, dict):
        return tuple(item.values())
    return tuple(item) if isinstance(item, tuple) else (item.seen, item.reward)


class Replay:
    __slots__ = ("__count", "grown", "items", "last", "make", "priorities", "python_rng", "rng")

    def __init__(self, make, container):
        self.make, self.items = make, container()
        self.priorities, self.grown, self.__count = np.zeros(4), np.zeros(0), 0
        self.rng, self.python_rng = np.random.default_rng(), random.Random()

    def play(self, times):
        drawn = []
        for _ in range(times):
            self.last = self.rng.normal(size=2)
            self.items.append(self.make(self.last, self.python_rng.random()))
            self.priorities[self.__count % 4] += self.last[0]
            self.grown = np.append(self.grown, self.__count)
            self.__count += 1
            item = self.python_rng.choice(self.items)
            drawn.append((type(item).__name__, copy.deepcopy(pair_of(item)), self.priorities.copy(), self.grown.sum()))
        return drawn


@pytest.mark.parametrize("steps_before", [0, 1, 9], ids=["new", "behind", "ahead"])
@pytest.mark.parametrize("container", [list, functools.partial(collections.deque, maxlen=4)], ids=["list", "deque"])
@pytest.mark.parametrize("item", ITEMS)
def test_a_replay_buffer_goes_on_as_it_would_have(item, container, steps_before, path):
    saved, live = Replay(ITEMS[item], container), Replay(ITEMS[item], container)
    saved.play(6)
    live.play(steps_before)
    ws.save({"replay": saved}, path)
    held = [live, live.priorities, live.items, live.rng]
    state = ws.restore({"replay": live}, path)
    assert list(map(id, held)) == list(map(id, [state["replay"], live.priorities, live.items, live.rng]))
    assert_same(live.play(8), saved.play(8))


def test_a_buffer_that_makes_the_class_of_its_items_gets_items_of_its_own(path):
    saved, live, _ = (Bag(item=collections.namedtuple("Item", "a"), items=[]) for _ in range(3))
    saved.items.append(saved.item(1))
    ws.save(saved, path)
    assert type(ws.restore(live, path).items[0]) is live.item


def test_a_bare_deque_takes_its_records(path):
    ws.save({"memory": collections.deque([NamedExperience(1, 2)])}, path)
    assert ws.restore({"memory": collections.deque()}, path)["memory"][0].reward == 2


BEGINNINGS = {"None": lambda model: None, "empty": lambda model: {}, "an alias": lambda model: model.state_dict()}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("beginning", BEGINNINGS)
def test_an_early_stopper_keeps_its_best_weights_apart_from_the_models(beginning, order, path):
    def job():
        model = layers("a")
        stopper = Bag(model=model, best=np.inf, best_state=BEGINNINGS[beginning](model), log=logging.getLogger("x"))
        return dict([("stopper", stopper), ("model", model)][::order])

    saved, live = job(), job()
    saved["stopper"].best, saved["stopper"].best_state = torch.tensor(0.5), layers("a").state_dict()
    ws.save(saved, path)
    ws.restore(live, path)
    assert live["stopper"].model is live["model"] and live["stopper"].best == 0.5
    assert_same(live["model"].state_dict(), saved["model"].state_dict())
    assert_same(dict(live["stopper"].best_state), dict(saved["stopper"].best_state))


def test_going_back_takes_away_what_came_later(path):
    ws.save(Bag(best_state=None, table={}, history=[]), path)
    live = Bag(best_state={"w": np.ones(1)}, table={"a": np.ones(1)}, history=[np.ones(1)])
    assert vars(ws.restore(live, path)) == {"best_state": None, "table": {}, "history": []}


def test_an_agent_holds_its_model_and_its_optimizer(path):
    def agent(names):
        model = layers(*names)
        return Bag(model=model, optimizer=torch.optim.Adam(model.parameters()))

    saved, live = agent("ab"), agent("ba")
    step(saved.optimizer)
    ws.save(saved, path)
    ws.restore(live, path)
    assert_same(*(each.optimizer.state[each.model.a.weight] for each in (live, saved)))


def test_a_module_is_never_replaced_by_its_state_dict(path):
    ws.save({"stopper": Bag(best_model=layers("a"))}, path)
    assert refusal({"stopper": Bag(best_model=None)}, path).report.mismatched == ["stopper.best_model"]


def test_a_parameter_keeps_its_shape(path):
    ws.save(Bag(scale=torch.nn.Parameter(torch.ones(2))), path)
    assert refusal(Bag(scale=torch.nn.Parameter(torch.ones(3))), path).report.mismatched == ["scale"]


def test_what_was_one_list_is_one_again(path):
    episodes = [[1], [2]]
    ws.save(Bag(episodes=episodes, current=episodes[-1]), path)
    live = ws.restore(Bag(episodes=[], current=None), path)
    live.current.append(3)
    assert live.episodes == [[1], [2, 3]]


def test_what_began_as_one_value_and_has_parted_comes_back_apart(path):
    ws.save(Bag(lists=[[1], [2]], mean=np.ones(2), variance=np.full(2, 2.0)), path)
    zeros = np.zeros(2)
    live = ws.restore(Bag(lists=[[0]] * 2, mean=zeros, variance=zeros), path)
    assert (live.lists, live.mean[0], live.variance[0]) == ([[1], [2]], 1, 2)


def test_a_table_keeps_its_factory(path):
    saved, live = (Bag(q=collections.defaultdict(lambda: np.zeros(2))) for _ in range(2))
    saved.q[0, 1] += 1
    ws.save(saved, path)
    ws.restore(live, path)
    assert (live.q[0, 1].tolist(), live.q["new"].tolist()) == ([1, 1], [0, 0])


def test_a_new_attribute_is_a_mismatch_until_it_is_optional(path):
    ws.save({"meter": Bag(total=3)}, path)
    live = {"meter": Bag(total=0, count=7)}
    ws.restore(live, path, **suggested(refusal(live, path)))
    assert vars(live["meter"]) == {"total": 3, "count": 7}


def test_a_cached_property_does_not_outlive_the_values_that_it_came_from(path):
    class Cached(Bag):
        double = functools.cached_property(lambda self: 2 * self.value)

    ws.save(Cached(value=1), path)
    live = Cached(value=5)
    assert live.double == 10 and ws.restore(live, path).double == 2


def test_no_code_of_the_class_runs(path):
    calls = []

    class Watched:
        def __new__(cls):
            calls.append("__new__")
            return super().__new__(cls)

        def __setattr__(self, *args):
            calls.append("__setattr__")

        def __setstate__(self, state):
            calls.append("__setstate__")

    saved = Watched()
    vars(saved)["value"] = 1
    calls.clear()
    ws.save(Bag(items=[saved]), path)
    assert ws.restore(Bag(items=[]), path).items[0].value == 1 and not calls
    assert ws.load(path).state["items"][0].state == {"value": 1}


@pytest.mark.parametrize("name", ["this.Zen", "subprocess.Popen", "torch.utils.data.dataset.Subset"])
def test_a_file_cannot_choose_a_class_of_the_libraries(name, path):
    ws.save(Bag(items=[ws.Opaque(f"object {name}", state={})]), path)
    assert name in str(refusal(Bag(items=[]), path)) and "this" not in sys.modules


def test_an_object_of_another_class_is_a_mismatch(path):
    ws.save({"it": Experience(1, 2)}, path)
    assert refusal({"it": Bag(seen=0, reward=0)}, path).report.mismatched == ["it"]


OUT_OF_REACH = {
    "lock": threading.Lock,
    "Thread": threading.Thread,
    "BufferedRandom": tempfile.TemporaryFile,
    "TemporaryDirectory": tempfile.TemporaryDirectory,
    "socket": socket.socket,
    "generator": lambda: (each for each in range(3)),
    "list_iterator": lambda: iter([1]),
    "nditer": lambda: np.nditer(np.ones(1)),
    "Graph": torch._C.Graph,
    "DataLoader": lambda: torch.utils.data.DataLoader([1]),
}


@pytest.mark.parametrize("kind", OUT_OF_REACH)
def test_what_cannot_come_back_is_refused_by_name(kind, path):
    with pytest.raises(ws.UnsupportedError, match=rf"'replay\.inner' is a \S*{kind}"):
        ws.save({"replay": Bag(inner=OUT_OF_REACH[kind]())}, path)


def test_an_object_is_no_key(path):
    with pytest.raises(ws.UnsupportedError, match="Bag as a key"):
        ws.save({Bag(): 1}, path)


@dataclasses.dataclass
class Progress:
    epoch: int = 0
    tokens = 0

    def __post_init__(self):
        self.losses = []


@pytest.mark.parametrize("registered", [False, True])
def test_a_dataclass_has_more_than_its_fields(registered, path):
    if registered:
        ws.register_type(Progress)
    saved, live = Progress(3), Progress()
    saved.tokens, saved.losses = 9, [np.ones(2)]
    ws.save({"progress": saved}, path)
    ws.restore({"progress": live}, path)
    assert_same(vars(live), {"epoch": 3, "losses": [np.ones(2)], "tokens": 9})


def test_a_file_with_only_the_fields_still_restores(path):
    ws.save(ws.Opaque("__main__.Progress", state={"epoch": 3}), path)
    assert vars(ws.restore(Progress(), path)) == {"epoch": 3, "losses": []}


def test_a_dataclass_keeps_its_own_lock(path):
    saved, live = Progress(3), Progress()
    saved.lock, live.lock = threading.Lock(), (lock := threading.Lock())
    with pytest.warns(UserWarning, match="without its lock"):
        ws.save(saved, path)
    assert ws.restore(live, path).lock is lock and live.epoch == 3


@pytest.mark.parametrize("holder", [dict, types.SimpleNamespace])
def test_a_dataclass_does_not_lose_arrays_that_lie_beside_a_lock(path, holder):
    saved = Progress()
    saved.replay = holder(items=[np.ones(3)], lock=threading.Lock())
    with pytest.raises(ws.UnsupportedError, match=r"replay\.lock"):
        ws.save(saved, path)


def test_a_dataclass_does_not_lose_an_iterators_position(path):
    saved = Progress()
    saved.batches = iter([1])
    with pytest.raises(ws.UnsupportedError, match="'batches'"):
        ws.save(saved, path)


@pytest.mark.parametrize("place", [lambda bag: bag, lambda bag: {"bag": bag}, lambda bag: {"bags": [bag]}])
@pytest.mark.parametrize("functions", [{}, {"encode": vars, "decode": lambda state: Bag(**state)}])
def test_an_object_of_a_registered_class_is_filled_in_place(functions, place, path):
    ws.register_type(Bag, "bag", **functions)
    ws.save(place(Bag(items=np.ones(2), size=2)), path)
    live = Bag(items=np.zeros(2), size=0)
    ws.restore(place(live), path)
    assert_same(vars(live), {"items": np.ones(2), "size": 2})


def test_a_class_that_is_registered_later_loads_as_itself(path):
    ws.save([Bag(size=2)], path)
    ws.register_type(Bag)
    assert vars(ws.load(path)[0]) == {"size": 2}


def test_a_registered_constant_is_replaced_and_not_changed(path):
    ws.register_type(FrozenExperience)
    ws.save({"it": FrozenExperience(1, 2)}, path)
    default = FrozenExperience(0, 0)
    assert ws.restore({"it": default}, path)["it"].seen == 1 and default.seen == 0
