"""Agreement with COBalD before rounding to nodes, which is where the two differ on purpose."""

import json
import math
from dataclasses import dataclass

import pytest
import yaml
from cobald.controller.linear import LinearController
from cobald.controller.relative_supply import RelativeSupplyController
from cobald.controller.stepwise import RangeSelector
from cobald.decorator.standardiser import Standardiser
from cobald.interfaces import Pool
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from poolkeeper.api.pool import Scaling
from poolkeeper.planning.autoscaling import step
from poolkeeper.planning.limits import Limits
from poolkeeper.planning.stepwise import RuleTable
from tests.support.shared_data import REPOSITORY, shared_data

EXAMPLES = REPOSITORY / "examples" / "controllers"


def tick(bands, state, interval=1.0, minimum=-math.inf, maximum=math.inf, surplus=math.inf, backlog=math.inf):
    """On nodes so small that rounding to them is lost in the tolerance."""
    table = RuleTable(Scaling.model_validate({"stepwise": bands}).stepwise)
    return step(table, state | {"interval": interval}, Limits(2**-40, minimum, maximum, surplus, backlog))


def action(of, factor, offset):
    return f"{'0' if of == 'zero' else of} * {factor!r} + {offset!r}"


def band(rule):
    conditions = {
        "down": f"utilisation < {rule.get('low_utilisation')!r}",
        "up": f"allocation > {rule.get('high_allocation')!r}",
        "otherwise": None,
    }
    rules = [
        {"when": when, "demand": action(**rule[name]) if rule.get(name) else "demand"}
        for name, when in conditions.items()
        if "None" not in (when or "")
    ]
    return {"fromSupply": rule.get("supply", 0), "rules": rules}


def expression(controller):
    if controller["type"] == "switch":
        text = expression(controller["default"])
        for slave in sorted(controller["slaves"], key=lambda slave: slave["demand"]):
            text = f"demand >= {slave['demand']} ? ({expression(slave['controller'])}) : ({text})"
        return text
    low = f"utilisation < {controller.get('low_utilisation', 0.5)}"
    high = f"allocation > {controller.get('high_allocation', 0.5)}"
    if controller["type"] == "linear":
        change = f"{controller.get('rate', 1)} * interval"
        return f"{low} ? demand - {change} : {high} ? demand + {change} : demand"
    down, up = controller.get("low_scale", 0.9), controller.get("high_scale", 1.1)
    return f"{low} ? supply * {down} : {high} ? supply * {up} : supply"


def bands_of(controller, write=None):
    if controller and controller["type"] == "stepwise":
        return [band(rule) for rule in (controller["base"], *controller["rules"])]
    return [{"fromSupply": 0, "rules": [{"demand": expression(controller) if controller else write}]}]


def vectors(*groups):
    cases = json.loads(shared_data("cobald-vectors.json").read_text())["cases"]
    return [case for case in cases if case["group"] in groups and not case["quirk"]]


def check(case, bands_for):
    """Returns how many steps were compared."""
    state, controller = dict(case["pool"]), case["controller"]
    limits = {name: value for name, value in (case["standardiser"] or {}).items() if name != "granularity"}
    rounds = (case["standardiser"] or {}).get("granularity", 1) != 1
    compared = 0
    for given_step, expected in zip(case["steps"], case["expect"], strict=True):
        state |= given_step.get("pool", {})
        ours = tick(bands_for(given_step), state, (controller or {}).get("interval", 1.0), **limits)
        # COBalD remembers the unrounded value, which is what we keep.
        theirs = expected["visible_demand"] if rounds else expected["demand"]
        # It applies limits only when a rule writes, and forgets a value that rounding has moved a whole granule.
        unwritten = limits and theirs == state["demand"] and ours != pytest.approx(theirs)
        forgotten = rounds and abs(ours - expected["demand"]) >= case["standardiser"]["granularity"] - 1e-9
        if not unwritten and not forgotten:
            assert ours == pytest.approx(theirs, abs=1e-9), case["id"]
            compared += 1
        state["demand"] = theirs
    return compared


@pytest.mark.parametrize("group", ["stepwise", "linear", "relative_supply", "switch", "standardiser", "pipeline"])
def test_the_vectors_are_reproduced(group):
    cases = [case for case in vectors(group) if not case["error"] and "outside change" not in (case["note"] or "")]
    compared = sum(
        check(case, lambda each, case=case: bands_of(case["controller"], each.get("write"))) for case in cases
    )
    assert compared >= 0.95 * sum(len(case["steps"]) for case in cases) > 0


def test_band_tables_that_cobald_refuses_are_refused():
    cases = [case for case in vectors("stepwise") if case["error"]]
    assert cases
    for case in cases:
        with pytest.raises(ValidationError, match="same fromSupply"):
            tick(bands_of(case["controller"]), case["pool"])


def example(name):
    return yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text())["spec"]["scaling"]["stepwise"]


@pytest.mark.parametrize(
    ("name", "group", "settings"),
    [
        ("linear", "linear", {"low_utilisation": 0.5, "high_allocation": 0.9, "rate": 2}),
        ("relative-supply", "relative_supply", {"low_utilisation": 0.5, "high_allocation": 0.9, "low_scale": 0.9}),
        ("demand-switch", "switch", {"interval": 2}),
    ],
)
def test_the_shipped_controllers_reproduce_the_vectors_with_their_settings(name, group, settings):
    cases = [case for case in vectors(group) if not case["error"] and settings.items() <= case["controller"].items()]
    assert sum(check(case, lambda _: example(name)) for case in cases) >= 5


@dataclass
class SettablePool(Pool):
    supply: float = 0
    demand: float = 0
    utilisation: float = 0
    allocation: float = 0


cores = st.integers(0, 800).map(lambda quarters: quarters / 4)
ratios = st.integers(0, 20).map(lambda twentieths: twentieths / 20)
states = st.fixed_dictionaries({"supply": cores, "demand": cores, "utilisation": ratios, "allocation": ratios})
actions = st.tuples(st.sampled_from(["supply", "demand"]), st.sampled_from([0.0, 0.5, 1.0, 1.1]), st.integers(-9, 9))


@given(states, actions, st.dictionaries(cores.filter(bool), actions, max_size=4), cores, cores, cores, cores)
def test_bands_and_limits_agree_with_the_cobald_package(state, base, rules, minimum, headroom, surplus, backlog):
    limits = {"minimum": minimum, "maximum": minimum + headroom, "surplus": surplus + 1, "backlog": backlog + 1}
    pool = SettablePool(**state)
    of, factor, offset = RangeSelector(base, *rules.items()).get_rule(pool.supply)
    Standardiser(pool, **limits).demand = getattr(pool, of) * factor + offset
    bands = [{"fromSupply": start, "rules": [{"demand": action(*rule)}]} for start, rule in (rules | {0: base}).items()]
    assert tick(bands, state, **limits) == pytest.approx(pool.demand, abs=1e-9)


@given(states)
def test_the_shipped_controllers_agree_with_the_cobald_package(state):
    linear, relative = SettablePool(**state), SettablePool(**state)
    LinearController(linear, 0.5, 0.9, rate=2).regulate(1)
    RelativeSupplyController(relative, 0.5, 0.9, 0.9, 1.1).regulate(1)
    assert tick(example("linear"), state) == pytest.approx(linear.demand, abs=1e-9)
    assert tick(example("relative-supply"), state) == pytest.approx(relative.demand, abs=1e-9)
