"""The mean cost of the staleness check, periodic probes included, relative to a prediction."""

import time
from functools import partial

import torch
from common import initialize_benchmark, load_resnet, measure_median_times, print_table
from speed_hosts import create_random_inputs, fit_on_random_images

import libre_plug as libre
from libre_plug.conversion.state import get_converted_model
from libre_plug.inference.staleness import PROBE_INTERVAL_IMAGES, get_valid_calibration


def measure_check(model, batch_size):
    """Return the mean seconds of a check over two probe intervals, and those of a prediction.

    Each check follows a write that evicts the weights from the processor's cache, as a pass does.
    """
    converted, inputs = get_converted_model(model), create_random_inputs(batch_size)
    (prediction_seconds,) = measure_median_times([partial(libre.predict, model, inputs)], 3)
    call_count, total, cache_filler = (
        2 * PROBE_INTERVAL_IMAGES // batch_size,
        0.0,
        torch.zeros(2**23),
    )
    for _ in range(call_count):
        cache_filler.add_(1)
        start_time = time.perf_counter()
        get_valid_calibration(converted, image_count=batch_size)
        total += time.perf_counter() - start_time
    return total / call_count, prediction_seconds


def main():
    initialize_benchmark(__doc__, with_data_argument=False).parse_args()
    rows = []
    for name in "resnet18", "resnet50":
        model = libre.attach(load_resnet(name))
        fit_on_random_images(model)
        for batch_size in 1, 32:
            check, prediction = measure_check(model, batch_size)
            times = (f"{seconds * 1e3:.2f} ms" for seconds in (check, prediction))
            rows.append([name, batch_size, *times, f"{check / prediction:.2%}"])
    print_table(["Model", "Batch", "Check", "Prediction", "Fraction"], rows)


if __name__ == "__main__":
    main()
