"""From samples to medians, tables and the chart."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench.teams import Cases, Measured


def quartiles(samples: Sequence[float]) -> list[float]:
    return statistics.quantiles(samples, n=4) if len(samples) > 1 else list(samples) * 3


def _ratios(samples: Sequence[float], reference: Sequence[float]) -> list[float]:
    """Round by round, so that the machine's drift cancels."""
    return quartiles([mine / theirs for mine, theirs in zip(samples, reference, strict=True)])


def _less(samples: Sequence[float], reference: Sequence[float]) -> list[float]:
    return [mine - theirs for mine, theirs in zip(samples, reference, strict=True)]


def _scaled(samples: Sequence[float], factor: float) -> list[float]:
    return [each * factor for each in quartiles(samples)]


def _is_baseline(variant: str) -> bool:
    """PowerSGD is left out, since its gradients are far from the others'."""
    return not variant.startswith(("floor", "disthooks")) and "PowerSGD" not in variant


def summarize(teams: dict[str, Measured]) -> dict[str, Any]:
    """Sets each variant against its own team's floor, so that the processes' speeds cancel."""
    row: dict[str, Any] = {}
    above = {}
    for team, measured in teams.items():
        floor = measured.seconds["floor"]
        for variant, samples in measured.seconds.items():
            name = f"floor, {team}" if variant == "floor" else variant
            errors = [rank[variant] for rank in measured.facts if variant in rank]
            above[name] = _less(samples, floor)
            row[name] = {
                "ms": _scaled(samples, 1e3),
                "over_floor": _ratios(samples, floor),
                "error": max(errors, default=None),
            }
    if baselines := list(filter(_is_baseline, row)):
        best = min(baselines, key=lambda name: row[name]["over_floor"][1])
        for name in (name for name in row if name.startswith("disthooks")):
            row[name]["share"] = {"of": best, "quartiles": _ratios(above[name], above[best])}
    return row


def blocked_beside_measured(measured: Measured, blocked: float) -> str:
    """As means, which is what a profile gives."""
    lost = statistics.fmean(
        _less(measured.seconds["disthooks, profiled"], measured.seconds["floor"])
    )
    return (
        f"step less floor: {lost * 1e3:.0f} ms; blocked, by the report: "
        f"{blocked * 1e3:.0f} ms; ratio {blocked / lost:.2f}"
    )


def summarize_sizes(sizes: Cases) -> list[dict[str, Any]]:
    """The time of each all-reduce, and its ratio to the first team's."""
    lines = []
    for kib, teams in sizes.items():
        times = [each for measured in teams.values() for each in measured.seconds.items()]
        (baseline_name, baseline), *ours = times
        line = {"KiB": kib, f"{baseline_name}, us": _scaled(baseline, 1e6)}
        for name, samples in ours:
            line |= {
                f"{name}, us": _scaled(samples, 1e6),
                f"{name}, ratio": _ratios(samples, baseline),
            }
        lines.append(line)
    return lines


def summarize_scripts(scripts: Cases) -> list[dict[str, Any]]:
    """Gloo's collectives in a step on the rank that has the most, and the step's time."""
    return [
        {
            "script": title,
            "team": team,
            "Gloo collectives": f"{max(measured.facts):g}",
            "step, ms": _scaled(measured.seconds["step"], 1e3),
            "over stock": _ratios(measured.seconds["step"], teams["stock"].seconds["step"]),
        }
        for title, teams in scripts.items()
        for team, measured in teams.items()
    ]


def summarize_watching(cases: Cases) -> dict[str, list[dict[str, Any]]]:
    """What each team adds to stock's call, and what that comes to in a training step.

    Gloo's noise drowns the time that is added to a call with data, and to a step. So a step's
    share is its number of collectives times the largest median that is free of that noise: the
    time of an empty call, or the calling thread's processor time in any call.
    """
    calls, most, stock = [], {}, cases["calls"]["stock"]
    for team, measured in cases["calls"].items():
        medians = [0.0]
        for call, samples in measured.seconds.items() if team != "stock" else ():
            added = _scaled(_less(samples, stock.seconds[call]), 1e6)
            cpu = _scaled(_less(measured.cpu_seconds[call], stock.cpu_seconds[call]), 1e6)
            medians += [cpu[1], added[1]] if call.startswith("empty") else [cpu[1]]
            base = _scaled(stock.seconds[call], 1e6)
            calls.append(
                {"all_reduce": call, "team": team, "stock, us": base}
                | {"added, us": added, "added to the caller's CPU, us": cpu}
            )
        most[team] = max(medians) / 1e6
    steps = summarize_scripts({title: each for title, each in cases.items() if title != "calls"})
    for line in steps:
        base_step = cases[line["script"]]["stock"]
        share = most[line["team"]] * max(base_step.facts) / quartiles(base_step.seconds["step"])[1]
        line["calls x added, of a step"] = f"{share:.2%}"
    return {"calls": calls, "steps": steps}


def _spread(values: Sequence[float], digits: int = 2) -> str:
    low, median, high = values
    return f"{median:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def table(row: dict[str, Any]) -> str:
    lines = [f"  {'':30}{'ms: median (quartiles)':28}{'over the floor':24}error"]
    for name, each in row.items():
        error = "" if each["error"] is None else f"{each['error']:.1e}"
        ratio = _spread(each["over_floor"], 3)
        lines.append(f"  {name:30}{_spread(each['ms']):28}{ratio:24}{error}")
    for name, each in row.items():
        if share := each.get("share"):
            figure = _spread(share["quartiles"])
            lines.append(f"  {name}: {figure} of the time above the floor of {share['of']}")
    return "\n".join(lines)


def columns(lines: list[dict[str, Any]]) -> str:
    """A table under the lines' keys. A list is shown as its median and quartiles."""
    cells = [list(lines[0])]
    cells += [[_spread(v) if isinstance(v, list) else v for v in line.values()] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "   ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def bytes_table(cases: dict[str, dict[str, float]]) -> str:
    lines = [f"  {'bytes that leave a host, over the whole tensor':48}{'stock':8}disthooks"]
    for name, each in cases.items():
        stock = f"{each['stock']:.3f}" if "stock" in each else ""
        lines.append(f"  {name:48}{stock:8}{each['disthooks']:.3f}")
    return "\n".join(lines)


def memory_table(peaks: dict[str, list[float]]) -> str:
    lines = [f"  {name:30}{_spread(quartiles(each), 0)}" for name, each in peaks.items()]
    return "\n".join([f"  {'':30}MiB: median (quartiles)", *lines])


def chart(rows: dict[str, Any], path: Path) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    def stock(row: dict[str, Any]) -> list[Any]:
        return [each["over_floor"] for name, each in row.items() if _is_baseline(name)]

    compared = {title: row for title, row in rows.items() if "disthooks" in row and stock(row)}
    if not compared:
        return
    rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(8, 1.1 + 0.5 * len(compared)), layout="constrained")
    axes = figure.subplots()
    series = (
        (
            "best stock PyTorch",
            "#9aa5b1",
            -0.2,
            [min(stock(r), key=lambda q: q[1]) for r in compared.values()],
        ),
        (
            "disthooks",
            "#e8833a",
            0.2,
            [row["disthooks"]["over_floor"] for row in compared.values()],
        ),
    )
    for label, color, shift, values in series:
        places = [index + shift for index in range(len(values))]
        errors = [[q[1] - q[0] for q in values], [q[2] - q[1] for q in values]]
        bars = axes.barh(
            places,
            [q[1] for q in values],
            0.38,
            xerr=errors,
            color=color,
            label=label,
            ecolor="#555",
        )
        axes.bar_label(bars, fmt="%.2fx", padding=4, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(compared)), list(compared))
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    figure.supxlabel(
        "step time over the same step without communication (median and quartiles)", size="medium"
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None})
