"""Makes the checkout's top-level `adapters/` directory importable as `libre_plug.adapters`.

A wheel holds that directory as a real subpackage, which Python prefers to this file.
"""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from adapters import builtin_hosts, classifier, insightface, model_zoo, yolov5  # noqa: F401

__path__ = [str(Path(__file__).parents[1] / "adapters")]
