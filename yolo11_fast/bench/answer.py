"""The plain answer: how much faster, how much less memory, what limits the run now, and what each swap gives."""

from collections.abc import Iterator

from yolo11_fast.bench.results import OURS, STOCK, Key, Rows
from yolo11_fast.bench.targets import NEVER_SLOWER, gain

# A stage limits a run if it alone takes this share of the time.
LIMITING_SHARE = 0.85
SUBJECTS = {"step": "A step", "train": "Training", "val": "Validation, apart from loading,", "predict": "Prediction"}


def answer(rows: Rows, name: str) -> list[str]:
    """About the whole runs of the scenario called `name`, as far as they are measured."""
    rows = {key: row for key, row in rows.items() if key.name.startswith(name) and not row.error}
    return [*_speed(rows), *_limit(rows), *_start_up(rows), *_breakdown(rows)]


def _ours(rows: Rows, kind: str) -> list[Key]:
    return [key for key in rows if (key.kind, key.variant) == (kind, OURS)]


def _speed(rows: Rows) -> Iterator[str]:
    for kind, subject in SUBJECTS.items():
        for key in _ours(rows, kind):
            ours, metric = rows[key].metrics, NEVER_SLOWER[kind]
            others = {other.variant: row.metrics for other, row in rows.items() if other[:2] == key[:2]}
            if STOCK not in others:
                continue
            stock = others[STOCK]
            detail = f" with {key.name.rpartition('-')[2]}" if kind == "step" else ""
            sentence = f"{subject}{detail} runs at {gain(metric, ours[metric], stock[metric]):.2f}× the speed of stock"
            if kind == "train":
                sentence += f" ({ours['first_images_per_s'] / stock['first_images_per_s']:.2f}× in the first epoch)"
            compiled = [metrics[metric] for variant, metrics in others.items() if variant.startswith("compile")]
            if compiled:
                sentence += (
                    f" and {min(gain(metric, ours[metric], each) for each in compiled):.2f}× that of compiled stock"
                )
            change = ours["peak_mib"] / stock["peak_mib"] - 1
            cache = ", counting the images that it keeps on the GPU" if kind == "train" else ""
            yield f"{sentence}, in {abs(change):.0%} {'more' if change > 0 else 'less'} memory{cache}."


def _limit(rows: Rows) -> Iterator[str]:
    if not (steps := _ours(rows, "step")):
        return
    step = rows[steps[0]].metrics
    limit = "the host" if step["host_ms"] >= LIMITING_SHARE * step["wall_ms"] else "the GPU"
    evidence = f"Python takes {step['host_ms']:.1f} ms to queue a step of {step['wall_ms']:.1f} ms"
    if not (trainings := _ours(rows, "train")):
        yield f"A step is now limited by {limit}: {evidence}."
        return
    for when, metric in (("The first epoch is", "first_images_per_s"), ("Later epochs are", "images_per_s")):
        rate = rows[trainings[0]].metrics[metric]
        if rate < LIMITING_SHARE * step["images_per_s"]:
            rates = f"{rate:.0f} images/s, where steps could take {step['images_per_s']:.0f}"
            yield f"{when} now limited by the loader: {rates}."
        else:
            yield f"{when} now limited by {limit}: {evidence}."


def _start_up(rows: Rows) -> Iterator[str]:
    for key in _ours(rows, "train"):
        if (stock_key := key._replace(variant=STOCK)) not in rows:
            continue
        ours, stock = rows[key].metrics, rows[stock_key].metrics
        extras = {"in this run": ours["start_up_s"] - stock["start_up_s"]}
        for variant, when in (("empty cache", "with no kernels cached"), ("warm cache", "with kernels cached")):
            cached, plain = (rows.get(Key("start-up", key.name, each)) for each in (variant, STOCK))
            if cached and plain:
                extras[when] = cached.metrics["start_up_s"] - plain.metrics["start_up_s"]
        saved_s = 1 / stock["first_images_per_s"] - 1 / ours["first_images_per_s"]  # For each image, at the least.
        for when, extra_s in extras.items():
            if extra_s <= 0:
                yield f"Start-up takes no longer than stock's {when}."
            elif saved_s <= 0:
                yield f"Start-up takes {extra_s:.1f} s longer {when}, which the first epoch does not win back."
            else:
                images = extra_s / saved_s
                yield (
                    f"Start-up takes {extra_s:.1f} s longer {when}, and is won back after {images:,.0f} images: "
                    f"{images / stock['first_images_per_s']:.0f} s of stock training."
                )


def _breakdown(rows: Rows) -> Iterator[str]:
    for key, row in rows.items():
        if key.variant.startswith("without ") and (ours := rows.get(key._replace(variant=OURS))):
            metric = NEVER_SLOWER[key.kind]
            ratio = gain(metric, ours.metrics[metric], row.metrics[metric])
            yield f"{SUBJECTS[key.kind]} takes {ratio:.2f}× as long {key.variant}."
