"""From samples to medians, tables and the chart."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def quartiles(samples: Sequence[float]) -> list[float]:
    return statistics.quantiles(samples, n=4)


def _ratios(samples: Sequence[float], reference: Sequence[float]) -> list[float]:
    """Round by round, so that the machine's drift cancels."""
    return quartiles([mine / theirs for mine, theirs in zip(samples, reference, strict=True)])


def summarize(measured: dict[str, Any]) -> dict[str, Any]:
    return {
        name: {
            "ms": [seconds * 1e3 for seconds in quartiles(samples)],
            "over_floor": _ratios(samples, measured["samples"]["floor"]),
            "error": measured["errors"].get(name),
        }
        for name, samples in measured["samples"].items()
    }


def blocked_beside_measured(measured: dict[str, Any]) -> str:
    """As means, which is what a profile gives."""
    ours, floor = (statistics.fmean(measured["samples"][name]) for name in ("profiled", "floor"))
    return (
        f"step less floor: {(ours - floor) * 1e3:.0f} ms; blocked, by the report: "
        f"{measured['blocked'] * 1e3:.0f} ms; ratio {measured['blocked'] / (ours - floor):.2f}"
    )


def summarize_sizes(measured: dict[str, Any]) -> dict[str, Any]:
    return {
        size: {
            name: [seconds * 1e6 for seconds in quartiles(each)] for name, each in samples.items()
        }
        | {"ratio": _ratios(samples["disthooks"], samples["MPICH"])}
        for size, samples in measured.items()
    }


def _spread(values: Sequence[float], digits: int = 2) -> str:
    low, median, high = values
    return f"{median:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def table(row: dict[str, Any]) -> str:
    lines = [f"  {'':30}{'ms: median (quartiles)':28}{'over the floor':24}error"]
    for name, each in row.items():
        error = "" if each["error"] is None else f"{each['error']:.1e}"
        ratio = _spread(each["over_floor"], 3)
        lines.append(f"  {name:30}{_spread(each['ms']):28}{ratio:24}{error}")
    return "\n".join(lines)


def sizes_table(sizes: dict[str, Any]) -> str:
    lines = [f"  {'KiB':>6}  {'MPICH, us':30}{'disthooks, us':30}ratio"]
    for size, each in sizes.items():
        times = "".join(f"{_spread(each[name], 1):30}" for name in ("MPICH", "disthooks"))
        lines.append(f"  {int(size) >> 10:6}  {times}{_spread(each['ratio'])}")
    return "\n".join(lines)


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
        """PowerSGD is left out, since its gradients are far from the others'."""
        return [
            each["over_floor"]
            for name, each in row.items()
            if not name.startswith(("floor", "disthooks")) and "PowerSGD" not in name
        ]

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
    axes.set_xlabel("step time over the same step without communication (median and quartiles)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None})
