"""Epochs from the device loader, without a trainer."""

import multiprocessing
import random
import weakref
from collections import Counter
from itertools import count, islice

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torch.utils.data import DistributedSampler, SubsetRandomSampler, get_worker_info
from ultralytics.data.dataset import YOLODataset

from tests.integration.loader.support import (
    CPU,
    NO_AUGMENTATION,
    TENSORS,
    A,
    assert_same_batches,
    copy_of,
    count_reads,
    device_loader,
    rewrite_with_alpha,
    stock_dataset,
    stock_loader,
    with_effects,
)
from yolo11_fast.guard import memory
from yolo11_fast.integration.loader import DeviceLoader, UnsupportedError
from yolo11_fast.integration.loader.effects import effect_chances
from yolo11_fast.integration.loader.stages import stages_of
from yolo11_fast.ops import dispatch
from yolo11_fast.verify.graph_safety import forbid_host_sync


def two_epochs(loader):
    batches = [batch for epoch in (0, 1) for batch in loader.epoch(epoch, torch.uint8)]
    was_whole = loader.cache.is_whole
    loader.close()
    return batches, was_whole


def worker_ids(loader):
    return [worker.pid for worker in loader._workers.loader._iterator._workers]


def leads(batches):
    return Counter(file for batch in batches for file in batch["im_file"])


def test_the_kernel_gives_the_twins_batches(shapes, device):
    dataset = stock_dataset(shapes, fraction=0.2, mixup=0.3)
    with dispatch.strict():
        ours = list(device_loader(dataset, device).epoch(0, torch.float16, torch.channels_last))
    assert dispatch.calls["render_batch", dispatch.KERNEL] == len(ours) == 3
    assert ours[0]["img"].is_contiguous(memory_format=torch.channels_last)
    assert {ours[0][name].device for name in TENSORS} == {device}
    with dispatch.twins():
        assert_same_batches(ours, device_loader(dataset).epoch(0, torch.float16))


@pytest.mark.usefixtures("twins")
class TestOnTwins:
    @pytest.mark.parametrize("arguments", [{}, {"mixup": 0.2, "cache": "ram"}], ids=["defaults", "mixup-ram-cache"])
    def test_cache_size_and_workers_change_no_batch(self, shapes, arguments):
        dataset = stock_dataset(shapes, batch=2, imgsz=32, **arguments)
        from_ring, was_whole = two_epochs(device_loader(dataset, pool_share=0, workers=2))
        assert not was_whole
        from_whole, was_whole = two_epochs(device_loader(dataset))
        assert was_whole
        assert_same_batches(from_ring, from_whole)
        assert leads(from_ring[:30]) == leads(from_ring[30:]) == Counter(dataset.im_files)
        assert not multiprocessing.active_children()

    def test_the_whole_set_is_decoded_once(self, shapes):
        decoded = count_reads(dataset := stock_dataset(shapes, batch=2, imgsz=32))
        two_epochs(device_loader(dataset))
        assert sorted(decoded) == list(range(60))

    def test_the_ring_decodes_an_image_about_once_an_epoch(self, shapes):
        decoded = count_reads(dataset := stock_dataset(shapes, batch=2, imgsz=32))
        two_epochs(device_loader(dataset, pool_share=0))
        assert 60 < len(decoded) <= 2 * (60 + 15)  # The window of 15 starts full.

    @pytest.mark.parametrize("pool_share", [0, 0.5])
    def test_an_epoch_depends_on_its_number_and_the_seed_alone(self, shapes, pool_share):
        dataset = stock_dataset(shapes, batch=2, imgsz=32)
        loader = device_loader(dataset, workers=1, pool_share=pool_share)
        given_up = list(islice(loader.epoch(0), 11))
        second = list(loader.epoch(1))
        loader.close()
        assert_same_batches(second, device_loader(dataset).epoch(1))
        for other in (given_up[0], next(device_loader(dataset, seed=1).epoch(1))):
            assert not torch.equal(other["img"], second[0]["img"])

    def test_the_global_generators_are_left_alone(self, shapes):
        loader = device_loader(stock_dataset(shapes, fraction=0.3))
        before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        assert list(loader.epoch(0))
        assert (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()) == before

    def test_ranks_share_out_each_epoch(self, shapes):
        dataset = stock_dataset(shapes, imgsz=32)

        def rank_leads(rank, epoch):
            sampler = DistributedSampler(dataset, num_replicas=2, rank=rank)
            return leads(DeviceLoader(stock_loader(dataset, sampler=sampler), CPU).epoch(epoch))

        first = rank_leads(0, epoch=0)
        assert first + rank_leads(1, epoch=0) == Counter(dataset.im_files)
        assert first != rank_leads(0, epoch=1)

    @pytest.mark.parametrize(("drop_last", "sizes"), [(False, [7, 5]), (True, [7])])
    def test_the_last_batch(self, shapes, drop_last, sizes):
        stock = stock_loader(stock_dataset(shapes, batch=7, fraction=0.2), drop_last=drop_last)
        loader = DeviceLoader(stock, CPU)
        assert [len(batch["img"]) for batch in loader.epoch(0)] == sizes
        assert len(loader) == len(sizes)

    def test_no_tensor_of_the_batch_is_read_back(self, shapes):
        loader = device_loader(stock_dataset(shapes), workers=1)
        batches = loader.epoch(0)
        next(batches)
        with forbid_host_sync() as trace:
            next(batches)
        loader.close()
        assert trace

    @pytest.mark.parametrize(("batch", "chance"), [(1, 0.2), (4, 0.6), (4, 1.0)])
    def test_samples_take_an_effect_at_its_rate_and_decode_no_more_than_stock(self, shapes, batch, chance):
        dataset = with_effects(stock_dataset(shapes, batch=batch, imgsz=32), A.Fill(chance), A.Fill(0.0, level=9))
        decoded, loader = count_reads(dataset), device_loader(dataset)
        list(loader.epoch(0)), list(loader.epoch(1))
        decoded.clear()
        batches = list(loader.epoch(2))
        is_black = torch.cat([batch["img"].flatten(1).amax(1) == 0 for batch in batches])
        counts = torch.cat([batch["batch_idx"].long().bincount(minlength=len(batch["img"])) for batch in batches])
        assert abs(is_black.sum() - 60 * chance) <= 3 * (60 * chance * (1 - chance)) ** 0.5
        assert len(decoded) <= 60 * (chance + 0.3)
        assert counts[is_black].float().mean() > 1
        assert all(torch.equal(batch["batch_idx"], batch["batch_idx"].sort().values) for batch in batches)
        assert [effect.p for effect in stages_of(dataset).albumentations.transform.transforms] == [chance, 0.0]

    @pytest.mark.parametrize("library", ["made-up", "real"])
    def test_one_or_other_applies_its_second_effect_when_it_is_not_drawn(self, shapes, library):
        dataset = stock_dataset(shapes, imgsz=32, hsv_v=0.0)
        if library == "real":
            real = pytest.importorskip("albumentations")
            black, white = (real.RandomBrightnessContrast((level, level), 0) for level in (-1, 1))
            with_effects(dataset, real.OneOrOther(black, white, p=0.2), compose=real.Compose)
        else:
            with_effects(dataset, A.OneOrOther(A.Fill(0.5), A.Fill(0.5, level=255), p=0.2))
        levels = torch.cat([batch["img"].mean((1, 2, 3)) for batch in device_loader(dataset).epoch(0)])
        assert set(levels.round(decimals=2).tolist()) == {0, 1}
        assert 0.6 < levels.mean() < 0.95

    def test_albumentations_itself_is_drawn_ahead(self, shapes):
        real = pytest.importorskip("albumentations")
        dataset = with_effects(stock_dataset(shapes), real.ToGray(p=0.5), compose=real.Compose)
        images = torch.cat([batch["img"] for batch in device_loader(dataset).epoch(0)])
        assert 18 <= (images.amax(1) == images.amin(1)).flatten(1).all(1).sum() <= 42
        assert effect_chances(stages_of(dataset).albumentations) == (0.5,)

    @pytest.mark.parametrize("task", ["detect", "segment", "pose", "obb"])
    def test_samples_that_take_stocks_transforms_are_finished_as_stocks(self, data_for, task):
        arguments = NO_AUGMENTATION | {"fliplr": 1.0, "flipud": 1.0, "task": task}
        dataset = with_effects(stock_dataset(data_for(task).parent, **arguments), A.Fill(0.5, level=7))
        ours = list(DeviceLoader(stock_loader(dataset, shuffle=False), CPU).epoch(0, torch.uint8))
        stages_of(dataset).albumentations.transform = None
        is_filled = torch.cat([(batch["img"] == 7).flatten(1).all(1) for batch in ours])
        assert is_filled.any() and not is_filled.all()
        for mine, expected in zip(ours, stock_loader(dataset, shuffle=False), strict=True):
            assert mine.keys() == expected.keys()
            for name in mine.keys() & {"batch_idx", "cls", "bboxes", "keypoints", "masks", "sem_masks"}:
                torch.testing.assert_close(mine[name], expected[name])

    @pytest.mark.parametrize("edit", ["mosaic of nine", "copy-paste from another image"])
    def test_what_the_kernel_does_not_render_takes_stocks_transforms(self, data_for, edit):
        arguments = {} if edit == "mosaic of nine" else {"copy_paste": 1.0, "copy_paste_mode": "mixup"}
        datasets = [stock_dataset(data_for("segment").parent, hsv_h=0, hsv_s=0, hsv_v=0, **arguments) for _ in "ab"]
        for dataset in datasets:
            stages_of(dataset).mosaic.n, stages_of(dataset).flip_x.p = 4 if arguments else 9, 0.0
        random.seed(0)
        ours = next(DeviceLoader(stock_loader(datasets[0], batch_size=1, shuffle=False), CPU).epoch(0, torch.uint8))
        random.seed(0)
        expected = datasets[1][0]
        assert torch.equal(ours["img"][0], expected["img"])
        torch.testing.assert_close(ours["bboxes"], expected["bboxes"])

    @pytest.mark.both_versions
    def test_a_fourth_channel_has_the_border_of_the_installed_release(self, data, tmp_path):
        root = rewrite_with_alpha(copy_of(data.parent, tmp_path))
        dataset = stock_dataset(root, channels=4, **NO_AUGMENTATION | {"degrees": 90.0})
        if dataset.load_image(0)[0].shape[2] != 4:
            pytest.skip("this release reads only three channels")
        ours, stock = ([*batches] for batches in (device_loader(dataset).epoch(0, torch.uint8), stock_loader(dataset)))
        corners = [torch.cat([batch["img"][:, 3, 0, 0] for batch in batches]) for batches in (ours, stock)]
        assert corners[0].mode().values == corners[1].mode().values

    @pytest.mark.parametrize("cache", ["ram", None])
    @pytest.mark.parametrize("workers", [0, 1])
    def test_images_that_are_written_again_are_read_again(self, shapes, tmp_path, cache, workers):
        dataset = stock_dataset(copy_of(shapes, tmp_path), fraction=0.1, cache=cache, **NO_AUGMENTATION)
        loader = device_loader(dataset, workers=workers)
        assert all(batch["img"].max() > 0.5 for batch in loader.epoch(0))
        for index, file in enumerate(dataset.im_files):
            if cache:
                dataset.ims[index][:] = 0
            else:
                Image.new("RGB", Image.open(file).size).save(file)
        if cache and workers:  # Stock's workers need this too.
            loader.reset()
        assert all(batch["img"].max() < 0.5 for batch in loader.epoch(1))
        loader.close()

    def test_a_reset_keeps_the_memory_of_a_grown_cache_and_none_of_its_images(self, shapes):
        decoded = count_reads(dataset := stock_dataset(shapes, batch=2, imgsz=32))
        loader = device_loader(dataset)
        list(loader.epoch(0))
        pixels = loader.cache.pixels()
        loader.reset()
        list(loader.epoch(1))
        assert loader.cache.pixels() is pixels and loader.cache.is_whole
        assert sorted(decoded) == sorted([*range(60)] * 2)

    def test_workers_that_are_not_forked_give_the_same_batches(self, shapes):
        forked, spawned = (device_loader(stock_dataset(shapes, fraction=0.1), workers=1) for _ in range(2))
        spawned.stock.multiprocessing_context = "spawn"
        assert_same_batches(spawned.epoch(0), forked.epoch(0))
        forked.close(), spawned.close()

    @pytest.mark.parametrize("kind", ["endless", "varying", "subset"])
    @pytest.mark.parametrize("workers", [0, 1])
    def test_a_sampler_of_ones_own_gives_stocks_batches_and_no_other_image(self, shapes, kind, workers):
        class Own:
            def __init__(self):
                self.passes = count()

            def __len__(self):
                return 10

            def __iter__(self):
                return (step % 13 for step in (count() if kind == "endless" else range(7 + 4 * next(self.passes))))

        def files(epoch):
            loader = stock_loader(dataset, sampler=SubsetRandomSampler([3]) if kind == "subset" else Own())
            loader.num_workers = workers if epoch else 0
            ours = DeviceLoader(loader, CPU)
            found = [[batch["im_file"] for batch in (ours.epoch(number) if epoch else loader)] for number in range(3)]
            ours.close()
            return found

        decoded = count_reads(dataset := stock_dataset(shapes, imgsz=32))
        assert files(epoch=True) == files(epoch=False)
        assert max(decoded) < 13

    def test_worker_init_fn_runs_in_each_worker_and_finds_its_data_set(self, shapes, tmp_path):
        def note_down(worker):
            (tmp_path / str(worker)).write_text(type(get_worker_info().dataset).__name__)

        def drop_mosaic(_):
            stages_of(get_worker_info().dataset).mosaic.p = 0.0

        loader = device_loader(stock_dataset(shapes, fraction=0.2), workers=2)
        loader.stock.worker_init_fn = note_down
        assert len(list(loader.epoch(0))) == 3
        assert [file.read_text() for file in tmp_path.iterdir()] == ["YOLODataset"] * 2
        loader.stock.worker_init_fn = drop_mosaic
        loader.reset()
        with pytest.raises(UnsupportedError, match="worker_init_fn changes the data set"):
            next(loader.epoch(1))
        loader.close()

    def test_no_image_passes_through_dev_shm(self, shapes):
        loader = device_loader(stock_dataset(shapes, cache="ram"), workers=1)

        def shared_tensors(*processes):
            return {one.path for process in processes for one in process.memory_maps() if "/shm/torch" in one.path}

        before = shared_tensors(psutil.Process())
        for _ in islice(loader.epoch(0), 3):
            assert shared_tensors(psutil.Process(), *map(psutil.Process, worker_ids(loader))) <= before
        loader.close()

    @pytest.mark.parametrize("workers", [0, 1])
    def test_a_data_set_that_redraws_its_index_stays(self, shapes, workers):
        class Weighted(YOLODataset):
            def __getitem__(self, index):
                self.draws = getattr(self, "draws", 0) + 1
                if self.draws % 2:
                    return super().__getitem__(np.random.choice([1, 2], p=[0.9, 0.1]))
                return self.transforms(self.get_image_and_label(5))

        dataset = stock_dataset(shapes, imgsz=32)
        dataset.__class__ = Weighted
        loader = device_loader(dataset, workers=workers)
        drawn = leads(loader.epoch(0))
        loader.close()
        assert drawn.keys() <= {dataset.im_files[index] for index in (1, 2, 5)}
        assert drawn[dataset.im_files[5]] == 30 >= drawn[dataset.im_files[1]] > 20
        assert not multiprocessing.active_children()

    def test_a_grown_cache_that_gives_its_memory_back_loses_no_batch(self, shapes):
        dataset = stock_dataset(shapes, batch=2, imgsz=32)
        loader, batches = device_loader(dataset, workers=1), []
        for batch in loader.epoch(0):
            batches.append(batch)
            if len(batches) == 20:
                assert loader.cache.is_whole and memory.held_bytes(memory.Use.IMAGES) >= loader.cache.total
                loader.cache.give_back()
        assert leads(batches) == Counter(dataset.im_files) and not loader.cache.is_whole
        loader.close()

    @pytest.mark.parametrize("arguments", [{}, {"rect": True}, {"cache": "disk"}], ids=["plain", "rect", "disk-cache"])
    def test_data_sets_as_people_have_them(self, shapes, tmp_path, arguments):
        root = copy_of(shapes, tmp_path / "mes données (été)")
        images, labels = (sorted((root / folder / "train").iterdir()) for folder in ("images", "labels"))
        labels[0].unlink()
        labels[1].write_text("")
        labels[2].write_bytes(b"\xef\xbb\xbf0 0.5 0.5 0.4 0.4\r\n\r\n1\t0.5 0.5 1.005 0.2 \r\n")
        Image.open(images[3]).resize((10, 16)).save(images[3])
        Image.open(images[4]).resize((50, 400)).save(images[4])
        turned = Image.Exif()
        turned[0x0112] = 6
        Image.open(images[5]).resize((80, 40)).save(images[5], exif=turned)
        Image.open(images[6]).convert("L").save(images[6])
        images[7].write_bytes(images[7].read_bytes()[:-200])
        images[8].write_bytes(b"not a JPEG")
        images[9].rename(images[9].with_stem("café n° 9")), labels[9].rename(labels[9].with_stem("café n° 9"))

        dataset = stock_dataset(root, **NO_AUGMENTATION, **arguments)
        stock = stock_loader(dataset, shuffle=False)
        for ours, expected in zip(DeviceLoader(stock, CPU).epoch(0, torch.uint8), stock, strict=True):
            assert ours.keys() == expected.keys()
            for name in ("im_file", "ori_shape", "resized_shape", "ratio_pad"):
                assert ours[name] == expected[name]
            torch.testing.assert_close(ours["img"], expected["img"], rtol=0, atol=1)
            torch.testing.assert_close(*([batch[name] for name in TENSORS[1:]] for batch in (ours, expected)))

    def test_a_set_of_one_image_without_objects(self, shapes):
        dataset = stock_dataset(shapes, fraction=0.01, classes=[99], mixup=1.0, cutmix=1.0)
        (batch,) = device_loader(dataset).epoch(0)
        assert [tuple(batch[name].shape) for name in TENSORS] == [(1, 3, 64, 64), (0,), (0, 1), (0, 4)]

    def test_an_image_that_changed_since_the_scan_is_named(self, shapes, tmp_path):
        dataset = stock_dataset(copy_of(shapes, tmp_path), fraction=0.2)
        Image.new("RGB", (90, 20)).save(dataset.im_files[5])
        loader = device_loader(dataset, workers=1)
        with pytest.raises(UnsupportedError, match=r"^\S+000005.jpg was read as uint8 \(15, 64, 3\)") as raised:
            list(loader.epoch(0))
        pixels = weakref.ref(loader.cache.pixels())
        loader.close()  # Stock's workers are about to be forked, and the error's traceback must hold no device memory.
        assert pixels() is None and raised.value

    def test_a_share_past_all_memory_is_refused(self, shapes):
        with pytest.raises(ValueError, match="pool_share: expected a number from 0 to 1, got 50"):
            device_loader(stock_dataset(shapes), pool_share=50)


@pytest.mark.gpu
@pytest.mark.parametrize("pool_share", [0, 0.5])
def test_uploads_keep_their_order_behind_slow_steps_and_never_sync(shapes, device, pool_share):
    dataset = stock_dataset(shapes, batch=2, imgsz=320)
    loader = device_loader(dataset, device, workers=2, pool_share=pool_share)
    batches = loader.epoch(0, torch.uint8)
    ours = [next(batches)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in batches:
            torch.cuda._sleep(20_000_000)
            ours.append(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    loader.close()
    with dispatch.twins():
        assert_same_batches(ours, device_loader(dataset).epoch(0, torch.uint8))
