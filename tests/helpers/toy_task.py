"""A task that is defined outside the package. Importing this module registers it."""

import libre_plug as libre


@libre.register_task
class CountingTask(libre.Task):
    """The output is a count of objects, `[B]`."""

    name = "counting"

    def compute_unlabeled_attack_loss(self, output, generator):
        return output

    def describe_output(self, output):
        return [(count, f"{count} objects") for count in output.round().long().tolist()]
