"""`Report` and `Robustness`: results that print as tables, and save as JSON or HTML."""

import json
import math
from abc import ABC, abstractmethod
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast

from libre_plug.errors import InputError
from libre_plug.evaluation.reporting import page, tables
from libre_plug.evaluation.results import DetectionResults, RobustnessResults
from libre_plug.utils.files import PathLike, atomic_write, check_writable
from libre_plug.utils.torch_internals import tree_map_only

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Document(ABC):
    """The output formats of a results dataclass. `legend` defines the terms on the HTML page."""

    model: str
    notes: list[str]
    title: ClassVar[str]
    legend: ClassVar[str]

    def create_headlines(self) -> list[str]:
        return []

    @abstractmethod
    def create_tables(self) -> list[tables.Table]: ...

    @abstractmethod
    def create_plots(self) -> dict[str, Figure]:
        """Return the figures by title. Only this imports matplotlib, which is slow to load."""

    def __str__(self) -> str:
        paragraphs = "\n".join(self.notes), "\n".join(self.create_headlines())
        return "\n\n".join(filter(None, [*map(str, self.create_tables()), *paragraphs]))

    def to_json(self) -> str:
        """Return strict JSON, in which a non-finite score is null."""
        record = asdict(cast(Any, self))
        record = tree_map_only(float, lambda x: x if math.isfinite(x) else None, record)
        return json.dumps(record, indent=1)

    def to_html(self) -> str:
        """Return one page that loads no external resource and contains none of the images."""
        return page.render_page(
            self.title,
            page.render_list(self.create_headlines()),
            page.render_tags("pre", [self.model]) + page.render_tags("p", [self.legend]),
            page.render_list(self.notes),
            *map(page.render_table, self.create_tables()),
            *(page.render_figure(title, figure) for title, figure in self.create_plots().items()),
        )

    def save(self, path: PathLike) -> None:
        """Write JSON or HTML, according to the suffix of `path`."""
        is_json = check_report_path(path).suffix.lower() == ".json"
        with atomic_write(path) as temporary_path:
            temporary_path.write_text(self.to_json() if is_json else self.to_html(), "utf-8")


class Robustness(RobustnessResults, Document):
    """What `robustness` returns."""

    title = "Robustness report"
    legend = (
        "“draws” is the number of weight draws of a Bayesian model behind one gradient, and “eot” "
        "the number of gradients that a step averages. The eot- attacks also apply a random image "
        "transform to each. ECE and MCE are the mean and maximum of |confidence - accuracy|."
    )

    def create_tables(self) -> list[tables.Table]:
        return [tables.create_robustness_table(self)]

    def create_plots(self) -> dict[str, Figure]:
        from libre_plug.evaluation.reporting.robustness_plots import create_robustness_plots

        return create_robustness_plots(self)


class Report(DetectionResults, Document):
    """What `evaluate` returns."""

    title = "Attack detection report"
    legend = (
        "An AUROC of 1 is perfect and 0.5 is chance. “Success” and “evaded” (successful and not "
        "flagged) are fractions of the attacked images that the model had predicted correctly. "
        "“TPR” is the true-positive rate at that false-alarm rate. Adaptive and orthogonal attacks "
        "target the score and not the baselines, so the baselines' results there are optimistic."
    )

    def create_headlines(self) -> list[str]:
        return tables.create_headlines(self)

    def create_tables(self) -> list[tables.Table]:
        return tables.create_detection_tables(self)

    def create_plots(self) -> dict[str, Figure]:
        from libre_plug.evaluation.reporting.detection_plots import create_detection_plots

        return create_detection_plots(self)


def check_report_path(path: PathLike) -> Path:
    if Path(path).suffix.lower() not in (".json", ".html", ".htm"):
        raise InputError(f"A report path must end with .json or .html, got {path}.")
    check_writable(path)
    return Path(path)
