"""What depends on the kind of output that a model has. Importing registers the built-in tasks."""

from libre_plug.tasks.base import AttackObjective, Task, create_task, register_task
from libre_plug.tasks.classification import ClassificationTask
from libre_plug.tasks.embedding import EmbeddingTask
from libre_plug.tasks.object_detection import ObjectDetectionTask

__all__ = [
    "AttackObjective",
    "ClassificationTask",
    "EmbeddingTask",
    "ObjectDetectionTask",
    "Task",
    "create_task",
    "register_task",
]
