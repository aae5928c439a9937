"""Plots of accuracy under attack, and reliability diagrams."""

from collections import defaultdict
from collections.abc import Callable

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from libre_plug.evaluation.reporting.tables import format_budget
from libre_plug.evaluation.results import AttackAccuracy, RobustnessResults

type Size = tuple[float, float]  # Width and height in inches.
# The points of each curve, by panel title and then by model name.
type Panels = dict[str, dict[str, list[tuple[float, float]]]]


def create_robustness_plots(results: RobustnessResults) -> dict[str, Figure]:
    plots = {}
    if panels := _group_curves(results, lambda x: (x.name, x.eps * 255), min_length=3):
        plots["Accuracy against budget"] = _plot_curves(panels, "budget, in 1/255")
    if panels := _group_curves(
        results, lambda x: (f"{x.family}, {format_budget(x.eps)}", x.steps), min_length=4
    ):
        plots["Accuracy against steps"] = _plot_curves(panels, "steps")
    return plots | {"Reliability on clean images": _plot_reliability(results)}


def create_grid(
    count: int, panel_size: Size = (3, 2.8), margin: Size = (1.6, 0), max_columns: int = 3
) -> tuple[Figure, list[Axes]]:
    """Return a figure with `count` panels, and `margin` more for its legend."""
    columns = min(max_columns, count)
    rows = -(-count // columns)
    size = panel_size[0] * columns + margin[0], panel_size[1] * rows + margin[1]
    figure = Figure(size, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def _group_curves(
    results: RobustnessResults,
    get_position: Callable[[AttackAccuracy], tuple[str, float | None]],
    min_length: int,
) -> Panels:
    """`get_position` returns a result's panel and x. Each curve starts at the clean accuracy."""
    panels: Panels = defaultdict(dict)
    for name, model in results.standings.items():
        for attack in model.attacked:
            title, x = get_position(attack)
            if x is not None:
                panels[title].setdefault(name, [(0, model.accuracy)]).append((x, attack.accuracy))
    return {key: x for key, x in panels.items() if len(next(iter(x.values()))) >= min_length}


def _plot_curves(panels: Panels, x_label: str) -> Figure:
    figure, grid = create_grid(len(panels))
    for (title, curves), axes in zip(panels.items(), grid, strict=True):
        handles = [
            axes.plot(*zip(*sorted(points), strict=True), marker="o", markersize=3)[0]
            for points in curves.values()
        ]
        axes.set(xlabel=x_label, ylabel="accuracy", ylim=(-0.02, 1.02))
        axes.set_title(title, fontsize=9)
    legend = figure.legend(handles, list(curves), loc="outside right upper", fontsize=8)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _plot_reliability(results: RobustnessResults) -> Figure:
    figure, grid = create_grid(len(results.standings))
    for (name, model), axes in zip(results.standings.items(), grid, strict=True):
        confidence, accuracy, counts = zip(*model.bins, strict=True)
        axes.plot([0, 1], [0, 1], color="lightgrey")
        axes.plot(confidence, accuracy, linewidth=1)
        axes.scatter(confidence, accuracy, [6 + 300 * count / model.images for count in counts])
        axes.set(xlabel="confidence", ylabel="accuracy", box_aspect=1)
        title = f"{name}\nECE {model.ece:.1%}, MCE {model.mce:.1%}"
        axes.set_title(title, fontsize=9, parse_math=False)
    return figure
