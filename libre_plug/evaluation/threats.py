"""`Threat`, and the expansion of attack names into the threats that an evaluation runs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from libre_plug.attacks.loop import ATTACKS, check_budget, check_minimum
from libre_plug.errors import InputError
from libre_plug.tasks import ClassificationTask, Task
from libre_plug.utils.records import normalize_fields, to_python_scalar

# The attacks of the paper's Tables 1, 2 and 4.
TRANSFER_ATTACKS = ("transfer-pgd", "transfer-mim", "transfer-tim", "transfer-dim")
WHITE_BOX_ATTACKS = ("fgsm", "bim", "cw", "pgd", "mim", "tim", "dim", "fgsm-l2", "bim-l2", "pgd-l2")
FACE_ATTACKS = tuple(name for name in WHITE_BOX_ATTACKS if name != "cw")
ADAPTIVE_WEIGHTS = (1.0, 4.0, 16.0)
# Attacks on the logit margin: the key of `ATTACKS` that each runs, and the cap on its margin.
MARGIN_ATTACKS = {
    "cw": ("bim", 0.0),
    "cw50": ("bim", 50.0),
    "spsa": ("spsa", math.inf),
    "orthogonal-pgd": ("orthogonal-pgd", math.inf),
}


@dataclass(frozen=True)
class Threat:
    """One attack at one budget.

    Attributes:
        attack: A key of `ATTACKS`, or "cw" (Eq. 18) or "cw50" (the same up to a margin of 50).
        eps: The budget in [0, 1] pixel units.
        targeted: Target a random other class, or impersonate a random other person.
        transfer: Attack the surrogate instead of the model.
        weight: For Appendix D's attack, the weight of the score that is subtracted from the loss.
            The score is in units of the distance from the clean median to the 90th percentile.
        steps, step_size, eot: As for `attack`. Orthogonal PGD takes 100 small steps by default.
        images: Attack at most this many images.
        draws: The number of fresh mean-field or dropout draws per gradient. By default C.
    """

    attack: str
    eps: float
    targeted: bool = False
    transfer: bool = False
    weight: float = 0.0
    steps: int | None = None
    step_size: float | None = None
    eot: int | None = None
    images: int | None = None
    draws: int | None = None

    def __post_init__(self) -> None:
        normalize_fields(self)
        if self.attack not in (known := dict.fromkeys([*ATTACKS, *MARGIN_ATTACKS])):
            raise InputError(
                f"There is no attack {self.attack!r}. Choose from {', '.join(known)}, "
                'optionally prefixed with "targeted-", "transfer-" or "adaptive-".'
            )
        if self.adaptive and self.transfer:
            raise InputError("An adaptive attack needs the model itself. Pass transfer=False.")
        if self.draws is not None:
            check_minimum(1, draws=self.draws)
        check_budget(self.eps)

    @property
    def adaptive(self) -> bool:
        return self.weight > 0 or self.attack == "orthogonal-pgd"

    @property
    def name(self) -> str:
        return self.format_name(ClassificationTask.attack_prefixes)

    def format_name(self, attack_prefixes: Sequence[str]) -> str:
        """Return the name with a task's prefixes for untargeted and targeted attacks."""
        prefix = "transfer-" * self.transfer + "adaptive-" * bool(self.weight)
        name = prefix + attack_prefixes[self.targeted] + self.attack
        eot = self.eot != 1 and self.eot
        options = {"weight": self.weight, "steps": self.steps, "eot": eot, "draws": self.draws}
        details = ", ".join(f"{key} {value:g}" for key, value in options.items() if value)
        return f"{name} ({details})" if details else name

    def limit_image_count(self, count: int) -> int:
        return min(self.images or count, count)


def plan_threats(
    attacks: Sequence[str | Threat] | None,
    budgets: Sequence[float] | None,
    *,
    full: bool = False,
    has_surrogate: bool = False,
) -> list[Threat]:
    """Return each named attack at each budget. An "adaptive-" name also sweeps the weight."""
    if attacks is not None:
        attacks = [attacks] if isinstance(attacks, str) else list(attacks)
    budgets = None if budgets is None else list(map(to_python_scalar, budgets))
    if attacks and "bnn-paper" in attacks:
        attacks = [*(x for x in attacks if x != "bnn-paper"), *_plan_bnn_paper(budgets)]
    budgets = budgets or [n / 255 for n in ((1, 2, 4, 8, 16) if full else (4, 16))]
    transfer = TRANSFER_ATTACKS if has_surrogate else ()
    if attacks is None and full:
        attacks = [*WHITE_BOX_ATTACKS, "cw50", "targeted-pgd", "adaptive-pgd", "orthogonal-pgd"]
        attacks = [*attacks, *transfer, Threat("spsa", max(budgets), images=16)]
    elif attacks is None:
        attacks = ["fgsm", "pgd", *transfer[:1], Threat("orthogonal-pgd", min(budgets), images=16)]
    threats = [
        threat
        for entry in attacks
        for threat in ([entry] if isinstance(entry, Threat) else _expand_name(entry, budgets))
    ]
    if not threats:
        raise InputError("attacks is empty. Name an attack, or pass None for the defaults.")
    if not has_surrogate and any(threat.transfer for threat in threats):
        raise InputError("A transfer attack is generated on another model. Pass a surrogate.")
    return list(dict.fromkeys(threats))


def adapt_threats(threats: list[Threat], task: Task, *, are_defaults: bool) -> list[Threat]:
    """Add or drop targeted defaults as `task` requires, and reject unsupported named ones."""
    if are_defaults and task.runs_targeted_by_default:
        return list(dict.fromkeys(threats + [replace(x, targeted=True) for x in threats]))
    supported = [x for x in threats if not x.targeted or len(task.attack_prefixes) > 1]
    if not are_defaults and supported != threats:
        raise InputError(
            f"Task {task.name!r} has no targeted attacks; they are for classifiers and faces. "
            "Name an untargeted one."
        )
    return supported


def _plan_bnn_paper(budgets: Sequence[float] | None) -> Iterator[Threat]:
    """Yield the BDAV paper's attacks, which use one weight draw per gradient, and their EOT."""
    for eps in budgets or [n / 255 for n in (2, 4, 8, 16)]:
        fgsm = Threat("fgsm", eps, draws=1)
        pgd = Threat("pgd", eps, steps=40, step_size=eps / 4, draws=1)
        l2 = Threat("pgd-l2", eps / 2, steps=40, step_size=eps / 8, draws=1)
        yield from (fgsm, replace(pgd, steps=10), pgd, replace(l2, steps=10), l2)
        for threat in fgsm, pgd:
            yield from (replace(threat, attack=f"eot-{threat.attack}"), replace(threat, eot=30))
    for steps in 10, 20, 40, 70, 100:
        yield Threat("pgd", 8 / 255, steps=steps, step_size=2 / 255, draws=1)


def _expand_name(name: str, budgets: Sequence[float]) -> list[Threat]:
    words = name.lower().replace("dodging-", "").replace("impersonation-", "targeted-").split("-")
    attack = "-".join(word for word in words if word not in ("targeted", "transfer", "adaptive"))
    threat = Threat(attack, 0.0, targeted="targeted" in words, transfer="transfer" in words)
    weights = ADAPTIVE_WEIGHTS if "adaptive" in words else (0.0,)
    return [replace(threat, eps=eps, weight=weight) for weight in weights for eps in budgets]
