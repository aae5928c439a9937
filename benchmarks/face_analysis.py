"""The detector inside insightface's FaceAnalysis: output parity, and whole-image attacks."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import torch
from common import initialize_benchmark, print_table
from face_detection import load_or_refine_face_detector
from insightface.app import FaceAnalysis
from insightface.data import get_image
from insightface.utils.face_align import estimate_norm
from torch.nn.functional import grid_sample

import libre_plug as libre
from libre_plug.adapters import insightface
from libre_plug.data.pixels import to_uint8
from libre_plug.evaluation.reporting.tables import format_budget, format_percent

CANVAS_SIZE = 320


def create_face_analysis(*files):
    with TemporaryDirectory() as model_directory:
        for file in files:
            shutil.copy(file, model_directory)
        app = FaceAnalysis(model_directory, providers=["CPUExecutionProvider"])
        app.prepare(-1, det_size=(640, 640))
        app.get(get_image("t1"))  # The face detector reopens its file for each new size.
    return app


def synthesize_photograph(crop, zoom):
    """Return a BGR image of an aligned face, scaled by `zoom` and rotated by 7 degrees."""
    matrix = cv2.getRotationMatrix2D((56, 56), 7, zoom)
    matrix[:, 2] += CANVAS_SIZE / 2 - 56
    bgr = np.ascontiguousarray(crop.permute(1, 2, 0).numpy()[..., ::-1])
    return cv2.warpAffine(
        bgr, matrix, (CANVAS_SIZE, CANVAS_SIZE), None, cv2.INTER_CUBIC, cv2.BORDER_REPLICATE
    )


def attack_photograph(model, image, faces, references, name, eps):
    """Run a dodging attack on all `faces` at once, through a differentiable alignment."""
    size = torch.tensor(image.shape[1::-1])
    points = torch.stack(
        [*torch.meshgrid([torch.arange(112.0)] * 2, indexing="xy"), torch.ones(112, 112)], 2
    )
    inverse_matrices = np.stack(
        [cv2.invertAffineTransform(estimate_norm(face.kps)) for face in faces]
    )
    grid = 2 * (points @ torch.from_numpy(inverse_matrices).float().mT[:, None]) / (size - 1) - 1
    loss = libre.attacks.embedding_loss(model, references)

    def compute_aligned_loss(x):
        crops = grid_sample(x.expand(len(faces), -1, -1, -1), grid, align_corners=True)
        return loss(crops).sum(0, keepdim=True)

    pixels = torch.from_numpy(image[..., ::-1].copy()).permute(2, 0, 1)[None] / 255
    adversarial = libre.attacks.attack(name, compute_aligned_loss, pixels, eps=eps)
    return np.ascontiguousarray(to_uint8(adversarial)[0].permute(1, 2, 0).numpy()[..., ::-1])


def compare_outputs(stock_app, app, image):
    expected, actual = stock_app.get(image), app.get(image)
    max_difference = max(
        np.abs(a.embedding - b.embedding).max() for a, b in zip(expected, actual, strict=True)
    )
    same_boxes = all((a.bbox == b.bbox).all() for a, b in zip(expected, actual, strict=True))
    print(f"{len(actual)} faces, same boxes: {same_boxes}")
    print(f"Maximum embedding difference: {max_difference:.2g}")
    print("Flagged:", [face.flagged for face in actual])


def benchmark_photographs(model, app, pairs, count, threshold):
    index = pairs.index[pairs.same][:count]
    with torch.no_grad():
        references = model(pairs.faces[index[:, 1]] / 127.5 - 1)
    rows = []
    for zoom in 1, 2:
        images = [synthesize_photograph(pairs.faces[i], zoom) for i in index[:, 0]]
        cases = [
            (image, faces, reference)
            for image, reference in zip(images, references, strict=True)
            if (faces := app.get(image, 1))
        ]
        clean_faces = [faces[0] for _, faces, _ in cases]
        clean_scores = [face.score for face in clean_faces]
        rows.append([zoom, "none", len(clean_faces), "-", "-", format_flag_rate(clean_faces)])
        for name, eps in ("fgsm", 4 / 255), ("pgd", 4 / 255), ("pgd", 16 / 255):
            attacked_faces, cosines = [], []
            for image, faces, reference in cases:
                adversarial = attack_photograph(model, image, faces, reference[None], name, eps)
                for face in app.get(adversarial, 1):
                    attacked_faces.append(face)
                    cosines.append(face.normed_embedding @ (reference / reference.norm()).numpy())
            rows.append(
                [
                    zoom,
                    f"{name} {format_budget(eps)}",
                    len(attacked_faces),
                    format_percent(np.mean(np.array(cosines) < threshold)),
                    libre.metrics.auroc(clean_scores, [face.score for face in attacked_faces]),
                    format_flag_rate(attacked_faces),
                ]
            )
    print_table(["Zoom", "Attack", "Faces", "Success rate", "AUROC", "Flagged"], rows)


def format_flag_rate(faces):
    return format_percent(np.mean([face.flagged for face in faces]))


def main():
    parser = initialize_benchmark(__doc__, with_data_argument=False)
    parser.add_argument("weights", type=Path, help="such as w600k_mbf.onnx")
    parser.add_argument("face_detector", type=Path, help="such as scrfd_500m_bnkps.onnx")
    parser.add_argument("data", type=Path, help="contains train/, val/ and pairs.txt")
    parser.add_argument("--images", type=int, default=32)
    args = parser.parse_args()
    model = load_or_refine_face_detector("default", args.weights, args.data)
    sample = get_image("t1")
    stock_app, app = (create_face_analysis(args.weights, args.face_detector) for _ in range(2))
    insightface.install(app, model)
    compare_outputs(stock_app, app, sample)
    faces = app.get(sample)
    references = torch.from_numpy(np.stack([face.embedding for face in faces]))
    for eps in 4 / 255, 16 / 255:
        attacked_faces = app.get(attack_photograph(model, sample, faces, references, "pgd", eps))
        print(
            f"The sample under PGD at {format_budget(eps)}:",
            [face.flagged for face in attacked_faces],
        )
    pairs = libre.Pairs.read(args.data / "pairs.txt", args.data / "val")
    with torch.no_grad():
        embeddings = torch.cat([model(x / 127.5 - 1) for x in pairs.faces.split(32)])
    cosines = torch.cosine_similarity(*embeddings[pairs.index.T])
    benchmark_photographs(
        model, app, pairs, args.images, libre.metrics.best_threshold(cosines, pairs.same)
    )


if __name__ == "__main__":
    main()
