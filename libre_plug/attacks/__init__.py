"""Attacks on any per-image loss, in [0, 1] pixel units."""

from libre_plug.attacks.loop import ATTACKS, Attack, attack
from libre_plug.attacks.losses import classifier_loss, embedding_loss
from libre_plug.attacks.object_detection import detector_loss

__all__ = ["ATTACKS", "Attack", "attack", "classifier_loss", "detector_loss", "embedding_loss"]
