"""libre_plug's attacks against foolbox's and torchattacks', on the same model and loss."""

import math
import time
from functools import partial

import foolbox
import torch
import torchattacks
from common import initialize_benchmark, load_resnet, load_splits, print_table
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchvision import transforms

from libre_plug import PixelScale
from libre_plug.adapters.classifier import IMAGENET
from libre_plug.attacks import attack, classifier_loss

EPS, STEP_SIZE, SPSA_STEP_COUNT = 16 / 255, 1 / 255, 2


def run_libre_attack(name, model, x, y):
    if name == "spsa":
        loss = classifier_loss(model, y, margin=math.inf, pixel_scale=PixelScale())
        return attack(name, loss, x, eps=EPS, steps=SPSA_STEP_COUNT)
    return attack(name, lambda x: cross_entropy(model(x), y, reduction="none"), x, eps=EPS)


def create_peer_attacks(model, x, y):
    """Return the peer library's name and its equivalent call, by attack name."""
    foolbox_model, l2_scale = foolbox.PyTorchModel(model, (0, 1), "cpu"), math.sqrt(x[0].numel())

    def wrap_foolbox(attack_class, norm_scale=1.0, *, iterative=True):
        options = {"steps": 20, "abs_stepsize": STEP_SIZE * norm_scale} if iterative else {}
        run_attack = attack_class(**options).run
        return "foolbox", partial(run_attack, foolbox_model, x, y, epsilon=EPS * norm_scale)

    def wrap_torchattacks(attack_class, **options):
        return "torchattacks", partial(attack_class(model, eps=EPS, **options), x, y)

    momentum = {"alpha": STEP_SIZE, "steps": 20, "decay": 1.0}
    return {
        "fgsm": wrap_foolbox(foolbox.attacks.FGSM, iterative=False),
        "bim": wrap_foolbox(foolbox.attacks.LinfBasicIterativeAttack),
        "pgd": wrap_foolbox(foolbox.attacks.LinfPGD),
        "fgsm-l2": wrap_foolbox(foolbox.attacks.FGM, l2_scale, iterative=False),
        "bim-l2": wrap_foolbox(foolbox.attacks.L2BasicIterativeAttack, l2_scale),
        "pgd-l2": wrap_foolbox(foolbox.attacks.L2PGD, l2_scale),
        "mim": wrap_torchattacks(torchattacks.MIFGSM, **momentum),
        "dim": wrap_torchattacks(torchattacks.DIFGSM, **momentum),
        "tim": wrap_torchattacks(torchattacks.TIFGSM, len_kernel=7, diversity_prob=0, **momentum),
        "spsa": wrap_torchattacks(
            torchattacks.SPSA, delta=1e-3, lr=0.01, nb_iter=SPSA_STEP_COUNT, nb_sample=64
        ),
    }


def main():
    parser = initialize_benchmark(__doc__)
    parser.add_argument("--size", type=int, default=112)
    parser.add_argument("--images", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    crop = [transforms.Resize(args.size), transforms.CenterCrop(args.size), transforms.ToTensor()]
    x, _ = next(iter(DataLoader(load_splits(args.data, transforms.Compose(crop))[2], args.images)))
    normalize = transforms.Normalize(IMAGENET.mean, IMAGENET.std)
    model = torch.nn.Sequential(normalize, load_resnet("resnet18")).eval().requires_grad_(False)
    y, rows = model(x).argmax(1), []
    for name, (library, peer_call) in create_peer_attacks(model, x, y).items():
        times, losses = [math.inf] * 2, [0.0] * 2
        for _ in range(args.repeats * (10 if name.startswith("fgsm") else 1)):
            for index, call in enumerate((partial(run_libre_attack, name, model, x, y), peer_call)):
                start_time = time.perf_counter()
                adversarial = call()
                times[index] = min(times[index], time.perf_counter() - start_time)
                losses[index] = cross_entropy(model(adversarial), y).item()
        rows.append(
            [name, library, f"{times[0] / times[1]:.2f}x", *(f"{loss:.1f}" for loss in losses)]
        )
    print_table(["Attack", "Peer", "Relative time", "Loss, libre_plug", "Loss, peer"], rows)


if __name__ == "__main__":
    main()
