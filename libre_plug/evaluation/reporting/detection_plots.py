"""The plots of a detector's report."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from libre_plug.evaluation.reporting.robustness_plots import create_grid, create_robustness_plots
from libre_plug.evaluation.reporting.tables import format_budget
from libre_plug.evaluation.results import AttackResult, DetectionResults
from libre_plug.metrics import to_score_array


def create_detection_plots(results: DetectionResults) -> dict[str, Figure]:
    return {
        "Scores of clean and attacked images": _plot_histograms(results),
        "ROC curves": _plot_roc_curves(results),
        "AUROC against budget, with 95% intervals": _plot_auroc_by_budget(results),
        "Similarity of the candidates at the last block, about their mean": _plot_cosines(results),
    } | (create_robustness_plots(results.robustness) if results.robustness else {})


def _plot_histograms(results: DetectionResults) -> Figure:
    """Fig. 2, for each attack."""
    figure, grid = create_grid(len(results.attacks), (2.8, 2), margin=(0, 0.4), max_columns=4)
    for attack, axes in zip(results.attacks, grid, strict=True):
        arrays = map(np.array, (results.clean_scores, attack.scores))
        clean, attacked = (scores[np.isfinite(scores)] for scores in arrays)
        bins = np.histogram_bin_edges(np.r_[clean, attacked], 30).tolist()
        for label, x, color in ("clean", clean, "tab:blue"), ("attacked", attacked, "tab:red"):
            weights = np.ones_like(x) / max(len(x), 1)
            axes.hist(x, bins, weights=weights, color=color, alpha=0.6, label=label)
        axes.axvline(results.threshold, color="black", linestyle="--", label="threshold")
        axes.set_title(f"{attack.name}, {format_budget(attack.eps)}", fontsize=9)
        axes.set_yticks([])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.supxlabel("score", fontsize=10)
    return figure


def _plot_roc_curves(results: DetectionResults) -> Figure:
    """One panel per budget. An attack has the same colour in every panel."""
    budgets = sorted({attack.eps for attack in results.attacks})
    figure, grid = create_grid(len(budgets), (3, 3.2), margin=(2.6, 0))
    for eps, axes in zip(budgets, grid, strict=True):
        axes.set(xlabel="false-alarm rate", ylabel="true-positive rate", box_aspect=1)
        axes.set_title(format_budget(eps))
        axes.plot([0, 1], [0, 1], color="lightgrey")
    for attacks, style in _iterate_series(results):
        for i, attack in enumerate(attacks):
            is_attacked = [0] * len(results.clean_scores) + [1] * len(attack.scores)
            x, y, _ = roc_curve(is_attacked, to_score_array(results.clean_scores + attack.scores))
            grid[budgets.index(attack.eps)].plot(x, y, label=None if i else attack.name, **style)
    return _add_legend(figure, results)


def _plot_auroc_by_budget(results: DetectionResults) -> Figure:
    figure = Figure((8.5, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="budget, in 1/255", ylabel="AUROC", ylim=(-0.02, 1.02))
    budgets = sorted({attack.eps for attack in results.attacks})
    for attacks, style in _iterate_series(results):
        x = [budgets.index(attack.eps) for attack in attacks]
        y = np.array([attack.detectors["score"].auroc for attack in attacks])
        errors = np.abs(np.array([attack.detectors["score"].interval for attack in attacks]).T - y)
        axes.errorbar(x, y, errors, marker="o", markersize=4, label=attacks[0].name, **style)
    axes.axhline(0.5, color="lightgrey", zorder=0)
    axes.set_xticks(range(len(budgets)), [f"{eps * 255:.3g}" for eps in budgets])
    return _add_legend(figure, results)


def _plot_cosines(results: DetectionResults) -> Figure:
    """Fig. 3, right."""
    figure = Figure((4.6, 3.7), layout="constrained")
    axes = figure.add_subplot(xlabel="candidate", ylabel="candidate")
    mesh = axes.pcolormesh(np.array(results.similarity), cmap="RdBu_r", vmin=-1, vmax=1)
    axes.locator_params(integer=True)
    axes.set_aspect(1)
    figure.colorbar(mesh, label="cosine")
    return figure


def _iterate_series(results: DetectionResults) -> Iterator[tuple[list[AttackResult], dict]]:
    """Yield each attack's results by ascending budget, and its line style (dashed if adaptive)."""
    by_name = defaultdict(list)
    for attack in sorted(results.attacks, key=lambda attack: attack.eps):
        by_name[attack.name].append(attack)
    palette = colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)])
    for attacks, color in zip(by_name.values(), itertools.cycle(palette)):
        yield attacks, {"color": color, "linestyle": "--" if attacks[0].adaptive else "-"}


def _add_legend(figure: Figure, results: DetectionResults) -> Figure:
    legend_height = 0.18 * len({attack.name for attack in results.attacks}) + 0.4
    figure.set_figheight(max(figure.get_figheight(), legend_height))
    figure.legend(loc="outside right upper", fontsize=8)
    return figure
