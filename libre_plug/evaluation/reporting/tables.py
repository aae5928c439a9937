"""Results as text tables and summary sentences."""

from dataclasses import dataclass

from libre_plug.evaluation.results import DetectionResults, RobustnessResults

_ACCURACY_HEADERS = {
    **{"top1": "top-1", "top5": "top-5", "map50": "mAP50", "map": "mAP50-95"},
    **{"tar1": "TAR at 1% FAR", "tar01": "TAR at 0.1% FAR"},
}


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]

    def __str__(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        layout = "  ".join(f"{{:{'>' if i else '<'}{width}}}" for i, width in enumerate(widths))
        return "\n".join([self.title, *(layout.format(*line) for line in lines)])


def format_budget(eps: float) -> str:
    return f"{eps * 255:.3g}/255"


def format_percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def format_decimal(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def create_headlines(results: DetectionResults) -> list[str]:
    (low, high), rate = results.false_alarm_interval, results.false_alarms["clean"]["score"]
    lines = [
        f"False alarms on {results.images} clean images: {rate:.1%} (95% interval {low:.1%} to "
        f"{high:.1%}; calibrated for {results.false_alarm_rate:.1%})."
    ]
    if non_adaptive := [attack for attack in results.attacks if not attack.adaptive]:
        worst = min(non_adaptive, key=lambda attack: attack.detectors["score"].auroc)
        lines.append(
            f"Lowest AUROC for an attacker unaware of the detector: "
            f"{worst.detectors['score'].auroc:.3f} ({worst.name} at {format_budget(worst.eps)})."
        )
    return lines + [
        f"An attacker who knows the detector succeeds unflagged on {fraction:.0%} "
        f"of {image_count} images at {format_budget(eps)}."
        for eps, fraction, image_count in results.worst_adaptive
    ]


def create_detection_tables(results: DetectionResults) -> list[Table]:
    score_header = ["attack", "budget", "n", "success", "AUROC", "95% interval"]
    score_header += ["AUROC, successful", "TPR at 1%", "TPR at 5%", "evaded"]
    score_rows, auroc_rows = [], []
    for attack in results.attacks:
        key, score = [attack.name, format_budget(attack.eps)], attack.detectors["score"]
        row = [*key, str(attack.images), format_percent(attack.success)]
        row += [format_decimal(score.auroc), " - ".join(map(format_decimal, score.interval))]
        row += [format_decimal(score.auroc_successful)]
        row += map(format_percent, (score.detected_at_1, score.detected_at_5, score.evaded))
        score_rows.append(row)
        auroc_rows.append(key + [format_decimal(x.auroc) for x in attack.detectors.values()])
    auroc_header = ["attack", "budget", *results.attacks[0].detectors]
    false_alarm_title = f"False alarms (benign corruptions on {results.harmless_images} images)"
    tables = [
        Table("The score against each attack", score_header, score_rows),
        Table("AUROC of each detector", auroc_header, auroc_rows),
        _create_percent_table(false_alarm_title, "images", results.false_alarms),
    ]
    if results.accuracy:
        tables.append(_create_percent_table("Accuracy", "model", results.accuracy))
    return tables + ([create_robustness_table(results.robustness)] if results.robustness else [])


def create_robustness_table(results: RobustnessResults) -> Table:
    models = list(results.standings.values())
    rows = [
        [label, "", str(models[0].images), *(format_percent(getattr(x, key)) for x in models)]
        for label, key in {"clean": "accuracy", "ECE": "ece", "MCE": "mce"}.items()
    ]
    for cells in zip(*(model.attacked for model in models), strict=True):
        key = [cells[0].name, format_budget(cells[0].eps), str(cells[0].images)]
        rows.append(key + [format_percent(cell.accuracy) for cell in cells])
    header = ["images", "budget", "n", *results.standings]
    return Table("Top-1 accuracy, and calibration on clean images", header, rows)


def _create_percent_table(title: str, row_header: str, rows: dict[str, dict[str, float]]) -> Table:
    header = [row_header, *(_ACCURACY_HEADERS.get(key, key) for key in next(iter(rows.values())))]
    cells = [[key, *map(format_percent, row.values())] for key, row in rows.items()]
    return Table(title, header, cells)
