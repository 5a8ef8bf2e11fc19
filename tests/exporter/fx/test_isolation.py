"""Tracing, refused or not, leaves every object and the process as it found them."""

import builtins
import random
import sys
import threading
from collections import OrderedDict, UserDict, defaultdict, deque
from contextlib import nullcontext, suppress
from functools import cached_property, lru_cache, partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from torch.ao.quantization import MinMaxObserver
from torch.export import Dim
from transformers.activations import ACT2FN

import qcompile
from qcompile import api
from tests.support.graphs import assert_same

X = torch.arange(4.0).view(2, 2)


def trace(model, *inputs, refused=False, **options):
    """Also as far as an op that cannot be traced, or one that cannot be translated."""
    last = {False: lambda y: y, "trace": lambda y: y.numpy(), "op": torch.special.bessel_j0}
    with pytest.raises(qcompile.UnsupportedError) if refused else nullcontext():
        return api.capture(lambda *xs: last[refused](model(*xs)), inputs or (X,), **options)


REFUSALS = pytest.mark.parametrize("refused", [False, "trace", "op"])


def touchy(base, touched):
    """A subclass whose every method, and even `__class__`, tells that it was used."""

    def telling(name):
        return lambda *_, **__: touched.append(name)

    spared = {"__init__", "__new__", "__class__", "__class_getitem__", "__init_subclass__"}
    methods = {x: telling(x) for x in dir(base) if callable(getattr(base, x)) and x not in spared}
    disguises = {x: property(telling(x)) for x in ("__class__", "__dict__", "size")}
    return type("Touchy", (base,), methods | disguises)


@pytest.mark.parametrize("base", [dict, OrderedDict, defaultdict, list, deque, set, tuple, object])
def test_no_code_of_an_object_runs(base):
    touched = []
    value = touchy(base, touched)()
    for name, arguments in ("__setitem__", ("a", X)), ("append", (X,)), ("add", (1,)):
        with suppress(AttributeError, TypeError):
            getattr(base, name)(value, *arguments)
    held = [value, {(touchy(object, touched), 1): 2}]
    touched.clear()
    trace(lambda x: x * len(held))
    assert touched == []


class Instances(OrderedDict):
    def __getitem__(self, key):
        return super().__getitem__(key)()


class Lazy(dict):
    loaded = False

    def __getitem__(self, key):
        if not self.loaded:
            self.loaded = True
            self.update(one=torch.ones(2))
        return super().__getitem__(key)


class Slotted:
    __slots__ = ("mask",)

    def get(self):
        if not hasattr(self, "mask"):
            self.mask = torch.ones(2)
        return self.mask


class Computed:
    shared = None

    @cached_property
    def mask(self):
        return torch.ones(2)

    @classmethod
    def get(cls):
        cls.shared = torch.ones(2) if cls.shared is None else cls.shared
        return cls.shared


@lru_cache
def memoized():
    return torch.ones(2)


def far_away():
    module = ModuleType("far")
    source = """
import torch
MASKS = {}
def a(): return b()
def b(): return c()
def c(): return d()
def d(): return MASKS.setdefault(2, torch.ones(2))
"""
    exec(source, vars(module))
    return eval("lambda: far.a()", {"far": module})


def nested(depth):
    return SimpleNamespace(a=nested(depth - 1)) if depth else {}


CACHES = {
    "instances": partial(lambda x: x["a"](torch.ones(2)), Instances(a=torch.nn.ReLU)),
    "lazy mapping": partial(lambda x: x["one"], Lazy()),
    "defaultdict": partial(lambda x: x["any"], defaultdict(lambda: torch.ones(2))),
    "UserDict": partial(lambda x: x.setdefault(0, torch.ones(2)), UserDict()),
    "slots": Slotted().get,
    "cached property": partial(lambda x: x.mask, Computed()),
    "class attribute": Computed.get,
    "lru_cache": memoized,
    "another module": far_away(),
    "deep": partial(lambda x: x.a.a.a.a.a.setdefault(0, torch.ones(2)), nested(5)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CACHES)
def test_no_cache_keeps_a_traced_tensor(name):
    def model(x):
        return x + cached()

    cached = CACHES[name]
    for refused in (False, "trace", "op"):
        trace(model, refused=refused)
    assert type(cached()) is torch.Tensor
    assert_same(model(X), X + 1)


def test_what_a_refused_model_changed_is_undone_in_order():
    recent, table, seen = OrderedDict(a=1, b=2, c=3), {"a": 1, "b": 2}, {1}
    counts, layer = np.zeros(2), torch.nn.Linear(2, 2)

    def model(x):
        recent.move_to_end(next(iter(recent)))
        table.pop("a", None)
        seen.add(len(seen) + 1)
        counts[0] += 1
        layer.register_forward_hook(lambda *_: None)
        layer.register_buffer("extra", torch.ones(1), persistent=False)
        layer.weight.requires_grad = False
        return layer.eval()(x)

    with pytest.raises(qcompile.UnsupportedError, match="later calls would differ"):
        trace(model)
    assert (list(recent), list(table), seen, counts[0]) == (["a", "b", "c"], ["a", "b"], {1}, 0)
    assert not layer._forward_hooks and not layer._non_persistent_buffers_set
    assert layer.training and layer.weight.requires_grad and not list(layer.buffers())


def test_a_tensor_that_is_only_read_is_not_written():
    mask = torch.tensor([True]).expand(2)
    with torch.inference_mode():
        frozen = torch.tensor([True, False])
    trace(lambda x: x * ~mask * ~frozen)
    assert mask._version == 0


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.add_(1),
        lambda w: w.__setitem__(0, 5),
        lambda w: torch._foreach_add_([w], 1),
        lambda w: torch.add(w, 1, out=w),
    ],
)
def test_a_write_to_a_real_tensor_is_undone(write):
    w = torch.ones(2)
    with suppress(qcompile.UnsupportedError):
        trace(lambda x: (write(w), x + w)[1])
    assert_same(w, torch.ones(2))


def test_autocast_keeps_no_traced_weight():
    layer = torch.nn.Linear(2, 2)
    with torch.autocast("cpu"):
        trace(layer)
        assert type(layer(X)) is torch.Tensor


def process():
    return (
        random.getstate(),
        np.random.get_state()[1].tobytes(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.backends.mkldnn.enabled,
        *(dict(vars(x)) for x in (torch.SymBool, torch.SymInt, torch.nn.Module, builtins)),
    )


@REFUSALS
def test_generators_and_settings(refused):
    def model(x):
        random.random(), np.random.rand(), torch.manual_seed(5)
        torch.set_grad_enabled(True), torch.set_default_dtype(torch.float64)
        torch.set_autocast_enabled("cpu", True)
        return x + 1 if x.shape[0] > 1 else x

    trace(torch.neg)  # the first trace imports
    before = process()
    trace(model, refused=refused, dynamic_shapes=({0: Dim.AUTO},))
    assert process() == before


@pytest.mark.parametrize(
    "make", [lambda: random, lambda: np.random, random.Random, np.random.default_rng]
)
def test_a_number_that_is_drawn_in_python_is_not_compiled_in(make):
    generator = make()
    with pytest.raises(qcompile.UnsupportedError, match="later calls would differ"):
        trace(lambda x: x * generator.random())


class Meanwhile:
    """Has another thread do some work in the middle of a trace, at a call that tracing ignores."""

    def __init__(self, work):
        self.turn, self.results = threading.Barrier(2, timeout=60), []
        self.thread = threading.Thread(target=self._run, args=(work,))
        self.thread.start()

    def _run(self, work):
        self.turn.wait()
        try:
            self.results.append(work())
        finally:
            self.turn.wait()


def test_what_another_thread_changes_stays_changed():
    class Service:
        def __init__(self):
            self.requests, self.count, self.settings = [], 0, {"gain": 2}

        def accept(self):
            self.requests.append("new")
            self.count += 1
            self.settings["name"] = "changed"
            return random.getrandbits(64)

        def predict(self, x):
            turn.wait(), turn.wait()
            return x * self.settings["gain"]

    service = Service()
    other = Meanwhile(service.accept)
    turn = other.turn
    api.capture(service.predict, (X,))
    other.thread.join()
    assert (service.requests, service.count, len(service.settings)) == (["new"], 1, 2)
    assert other.results != [random.getrandbits(64)]


def test_another_thread_sees_nothing_replaced():
    observer = MinMaxObserver()

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.observer = observer

        def forward(self, x):
            turn.wait(), turn.wait()
            return self.observer(x)

    def work():
        called = []
        sys.setprofile(lambda frame, *_: called.append(frame.f_code.co_filename))
        observer(torch.empty(0))
        sys.setprofile(None)
        return torch.SymBool.__bool__, any(x.endswith("quantization/observer.py") for x in called)

    expected, other = (torch.SymBool.__bool__, True), Meanwhile(work)
    turn = other.turn
    api.capture(Model(), (X,), ({0: Dim.AUTO},))
    other.thread.join()
    assert other.results == [expected] and "forward" not in vars(observer)


def test_the_models_own_changes_are_found_beside_other_threads():
    def model(x):
        state.calls += 1
        seen.append(1)
        return x

    state, seen, other = SimpleNamespace(calls=0), [], Meanwhile(lambda: None)
    with pytest.raises(qcompile.UnsupportedError, match="later calls would differ"):
        trace(model)
    other.turn.wait(), other.turn.wait(), other.thread.join()
    assert (state.calls, seen) == (0, [])


SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 16, "vocab_size": 32}
ARCHITECTURES = {
    "deberta-v2": SMALL | {"conv_kernel_size": 3},
    "qwen3_5_text": SMALL
    | {"layer_types": ["linear_attention"], "use_cache": False, "num_key_value_heads": 2}
    | {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
    "bert": SMALL | {"output_hidden_states": True},
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "vocab_size": 32},
    "vit": SMALL | {"image_size": 8, "patch_size": 4},
}


@pytest.mark.slow
def test_many_architectures_in_one_process():
    activations = list(dict.items(ACT2FN))
    for family, settings in ARCHITECTURES.items():
        model = transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(family, **settings)
        ).eval()
        model = model.encoder if family == "t5" else model
        x = torch.randn(1, 3, 8, 8) if family == "vit" else torch.randint(32, (1, 5))
        twin = type(model)(model.config).eval()
        twin.load_state_dict(model.state_dict())
        api.capture(model, (x,))
        with torch.no_grad():
            assert_same(model(x), twin(x))
        assert list(dict.items(ACT2FN)) == activations
