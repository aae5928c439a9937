"""Opening the models, checkpoints and data that commands name, by asking the registered hosts."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from libre_plug.conversion.host import Host, HostCheckpoint, ReadOptions, find_host, get_hosts
from libre_plug.conversion.state import get_converted_model, is_converted, require_pixel_scale
from libre_plug.data.images import check_image_size, open_image
from libre_plug.errors import CheckpointError, InputError, require
from libre_plug.inference.checkpoint import check_rebuilt_model, read_header, save
from libre_plug.inference.loader import get_preprocessing, skip_unreadable_file
from libre_plug.utils.console import create_progress_bar, print_error


@dataclass(frozen=True)
class Source:
    """A file path or a model name, and the host that reads it."""

    name: str
    host: Host

    @classmethod
    def from_model_name(cls, name: str) -> Source:
        return cls(name, next(host for host in get_hosts() if host.matches_source(name)))

    @classmethod
    def from_detector_path(cls, path: Path) -> Source:
        """A detector is in a host's own format, or else in that of `save`."""
        hosts = (host for host in get_hosts() if host.checkpoint_suffix)
        return cls(str(path), next((x for x in hosts if x.matches_source(str(path))), Host()))

    def check_options(self, **options: object) -> None:
        names = [f"--{name.replace('_', '-')}" for name, value in options.items() if value]
        invalid = ", ".join(name for name in names if name not in self.host.command_options)
        require(not invalid, f"{invalid} does not apply to {self.name}. Omit it.")

    def resolve_output_path(self, path: Path | None) -> Path:
        """Return `path` or the default. It must be read in the format that is written to it."""
        suffix = self.host.checkpoint_suffix or ".safetensors"
        path = path or Path(f"detector{suffix}")
        if Source.from_detector_path(path).host.checkpoint_suffix != self.host.checkpoint_suffix:
            raise InputError(f"{path} has the wrong suffix for this model. Use {suffix}.")
        return path

    def read_model(self, options: ReadOptions) -> HostCheckpoint:
        return self.host.read_checkpoint(self.name, options)

    def read_detector(self, options: ReadOptions, device: str | None) -> HostCheckpoint:
        if self.host.checkpoint_suffix:
            checkpoint = self.read_model(options)
        else:
            checkpoint = HostCheckpoint(_load_model(Path(self.name)))
        if not is_converted(checkpoint.model):
            raise CheckpointError(f"{self.name} is a plain model. Run `libre-plug refine` on it.")
        move_to_device(checkpoint.model, device)
        return checkpoint

    def write_detector(self, checkpoint: HostCheckpoint, path: Path) -> None:
        if self.host.checkpoint_suffix:
            return self.host.write_checkpoint(checkpoint, path)
        save(checkpoint.model, path)


def open_for_inference(path: Path, repo: Path | None, device: str | None) -> nn.Module:
    model = Source.from_detector_path(path).read_detector(ReadOptions(repo=repo), device).model
    return find_host(model).create_inference_model(model)


def set_resizing(
    model: nn.Module, resize: int | None, interpolation: str | None, crop_mode: str | None
) -> None:
    """Record `--resize`, `--interpolation` and `--crop-mode` in the model's preprocessing."""
    if not (resize or interpolation or crop_mode):
        return
    current = get_preprocessing(model)
    message = "--resize, --interpolation and --crop-mode apply to classifiers only. Omit them."
    require(not (current.letterbox or current.aligned), message)
    message = "The model's resizing is not known. Pass both --resize and --interpolation."
    require(bool(current.resize or (resize and interpolation)), message)
    mean_color = tuple(round(255 * mean) for mean in require_pixel_scale(model).mean)
    preprocessing = replace(
        current,
        resize=resize or current.resize,
        resize_width=None if resize else current.resize_width,
        interpolation=interpolation or current.interpolation,
        crop_mode=crop_mode or current.crop_mode,
        fill=mean_color if crop_mode == "border" else current.fill,
    )
    get_converted_model(model).update_config(preprocessing=preprocessing)


def select_distinct_files(model: nn.Module, files: list[Path]) -> list[Path]:
    """Return one readable file for each photograph, so that no copy is in two splits."""
    from libre_plug.data.duplicates import ImageSummary, select_distinct_images

    preprocessing, summaries = get_preprocessing(model), {}
    with create_progress_bar("Finding duplicates", len(files), True, "image") as bar:
        for file in files:
            with skip_unreadable_file():
                check_image_size(image := open_image(file), preprocessing, file)
                summaries[file] = ImageSummary.from_image(image)
            bar.update()
    readable_files = list(summaries)
    distinct = [readable_files[i] for i in select_distinct_images(list(summaries.values()))]
    if copy_count := len(summaries) - len(distinct):
        print_error(f"Skipped {copy_count} copies of other images.")
    return distinct


def list_split_files(data: Path, *splits: str, repo: Path | None) -> list[Path]:
    """If `data` is a host's data set file, return the images of the first split that it has."""
    return next(filter(None, (x.list_data_files(data, splits, repo) for x in get_hosts())), [])


def move_to_device(model: nn.Module, device: str | None) -> nn.Module:
    try:
        return model.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"--device {device} is not usable ({error}). Try cpu.") from error


def _load_model(path: Path) -> nn.Module:
    header = read_header(path)
    if header.config.pixel_scale is None:
        raise CheckpointError(
            f"{path} states no pixel scale, so image files cannot be prepared for it. "
            "Make it with attach(), or pass pixel_scale= to convert()."
        )
    for host in get_hosts():
        if (model := host.load_model(path, header.config)) is not None:
            check_rebuilt_model(model, path)
            return model.eval()
    raise CheckpointError(
        f"{path} holds a {header.model_class} that no registered host can build. "
        "Build it in Python and call load()."
    )
