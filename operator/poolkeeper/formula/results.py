"""The `results` string of an autoscale run."""

from collections.abc import Mapping

from poolkeeper.formula.state import PoolState
from poolkeeper.formula.symbols import DEALLOCATION, DEDICATED_TARGET, DEFAULT_DEALLOCATION, SPOT_TARGET
from poolkeeper.formula.values import TICKS_PER_SECOND, Interval, Timestamp, Value


def format_results(dedicated: int, low_priority: int, deallocation: str, variables: Mapping[str, Value]) -> str:
    service = f"{DEDICATED_TARGET}={dedicated};{SPOT_TARGET}={low_priority};{DEALLOCATION}={deallocation}"
    names = sorted(variables, key=lambda name: name.lstrip("$").lower())
    return ";".join([service, *(f"{name}={_format_value(variables[name])}" for name in names)])


def unchanged_results(state: PoolState) -> str:
    """What the service reports beside an error: the targets that the pool keeps."""
    return format_results(state.target_dedicated, state.target_low_priority, DEFAULT_DEALLOCATION, {})


def _format_value(value: Value) -> str:
    match value:
        case float():
            return repr(value).removesuffix(".0") if value else "0"
        case tuple():
            return f"[{','.join(map(_format_value, value))}]"
        case Timestamp():
            return value.utc.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        case Interval():
            return _format_interval(value)
        case _:
            return value


def _format_interval(interval: Interval) -> str:
    seconds, ticks = divmod(abs(interval.ticks), TICKS_PER_SECOND)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    sign = "-" if interval.ticks < 0 else ""
    day_part = f"{days}." if days else ""
    fraction = f".{ticks:07}" if ticks else ""
    return f"{sign}{day_part}{hours:02}:{minutes:02}:{seconds:02}{fraction}"
