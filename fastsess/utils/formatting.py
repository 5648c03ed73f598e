"""Number formats that the command line and the written tables share."""


def format_percent(value: float, deviation: float | None = None) -> str:
    return f"{100 * value:.2f}" + ("" if deviation is None else f" ± {100 * deviation:.2f}")
