"""Options that resolve the ambiguities of a flight log, shared by every command that reads one."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

if TYPE_CHECKING:
    from skymend_client.flight_logs.track import LogOptions

OrderOption = Annotated[
    Literal["lat,lon", "lon,lat"] | None,
    typer.Option(help="The order of coordinates that the log does not name, or names wrongly."),
]
UnitsOption = Annotated[
    Literal["m", "ft", "dm", "cm", "mm"] | None, typer.Option(help="The unit of a log's heights, where it names none.")
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column", metavar="MEANING=NAME", help="A log's header or number for lat, lon, height, altitude or time."
    ),
]
HomeAltitude = Annotated[
    float | None,
    typer.Option(metavar="METRES", help="The take-off point's altitude, for logs with no height above it."),
]
DayFirst = Annotated[
    bool | None,
    typer.Option("--day-first/--month-first", help="The order of a log's dates like 06/04/2018.", show_default=False),
]


def _build_log_options(
    order: OrderOption = None,
    units: UnitsOption = None,
    columns: Columns = None,
    home_altitude: HomeAltitude = None,
    day_first: DayFirst = None,
) -> "LogOptions":
    from skymend_client.flight_logs.track import LogOptions

    column_names = {quantity: name for quantity, _, name in (column.partition("=") for column in columns or ())}
    return LogOptions(order, units, column_names, day_first, home_altitude)


def add_log_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the `log_options` parameter of `command` with the options above, and pass it their `LogOptions`."""
    options = inspect.signature(_build_log_options).parameters
    parameters = [
        option.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for parameter in inspect.signature(command).parameters.values()
        for option in (options.values() if parameter.name == "log_options" else [parameter])
    ]

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        log_options = _build_log_options(**{name: arguments.pop(name) for name in options})
        command(**arguments, log_options=log_options)

    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {option.name: option.annotation for option in parameters}
    return run_command
