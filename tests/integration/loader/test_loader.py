"""Epochs from the device loader, without a trainer."""

import multiprocessing
import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DistributedSampler
from ultralytics.data import build_dataloader
from ultralytics.data.build import InfiniteDataLoader

from tests.integration.loader.support import (
    CPU,
    NO_AUGMENTATION,
    TENSORS,
    Blackout,
    assert_same_batches,
    copy_of,
    device_loader,
    stock_dataset,
    with_effects,
)
from yolo11_fast.integration.loader import DeviceLoader, UnsupportedError
from yolo11_fast.ops import dispatch
from yolo11_fast.verify.graph_safety import forbid_host_sync


def two_epochs(loader):
    batches = [batch for epoch in (0, 1) for batch in loader.epoch(epoch, torch.uint8)]
    was_whole = loader.pool.is_whole
    loader.close()
    return batches, was_whole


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
    def test_pool_size_and_workers_change_no_batch(self, shapes, arguments):
        dataset = stock_dataset(shapes, batch=2, imgsz=32, **arguments)
        from_ring, was_whole = two_epochs(device_loader(dataset, pool_share=0, workers=2))
        assert not was_whole
        from_whole, was_whole = two_epochs(device_loader(dataset))
        assert was_whole
        assert_same_batches(from_ring, from_whole)
        assert leads(from_ring[:30]) == leads(from_ring[30:]) == Counter(dataset.im_files)
        assert not multiprocessing.active_children()

    def test_the_whole_set_is_decoded_once(self, shapes, decoded):
        loader = device_loader(stock_dataset(shapes, batch=2, imgsz=32))
        two_epochs(loader)
        assert sorted(decoded[1:]) == list(range(60))  # The probe reads one.

    def test_the_ring_decodes_an_image_about_once_an_epoch(self, shapes, decoded):
        two_epochs(device_loader(stock_dataset(shapes, batch=2, imgsz=32), pool_share=0))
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
        loader = device_loader(with_effects(stock_dataset(shapes, fraction=0.3), Blackout(0.2)))
        before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        assert list(loader.epoch(0))
        assert (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()) == before

    def test_ranks_share_out_each_epoch(self, shapes):
        dataset = stock_dataset(shapes, imgsz=32)

        def rank_leads(rank, epoch):
            sampler = DistributedSampler(dataset, num_replicas=2, rank=rank)
            stock = InfiniteDataLoader(dataset, batch_size=4, sampler=sampler, collate_fn=dataset.collate_fn)
            return leads(DeviceLoader(stock, CPU).epoch(epoch))

        first = rank_leads(0, epoch=0)
        assert first + rank_leads(1, epoch=0) == Counter(dataset.im_files)
        assert first != rank_leads(0, epoch=1)

    @pytest.mark.parametrize(("drop_last", "sizes"), [(False, [7, 5]), (True, [7])])
    def test_the_last_batch(self, shapes, drop_last, sizes):
        stock = build_dataloader(stock_dataset(shapes, fraction=0.2), 7, 0, drop_last=drop_last, device="cpu")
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

    @pytest.mark.parametrize("batch", [1, 4])
    def test_only_samples_that_draw_an_effect_take_it(self, shapes, decoded, batch):
        dataset = with_effects(stock_dataset(shapes, batch=batch, imgsz=32), Blackout(0.2), Blackout(0.0))
        loader = device_loader(dataset)
        list(loader.epoch(0)), list(loader.epoch(1))
        decoded.clear()
        batches = list(loader.epoch(2))
        is_black = torch.cat([batch["img"].flatten(1).amax(1) == 0 for batch in batches])
        counts = torch.cat([batch["batch_idx"].long().bincount(minlength=len(batch["img"])) for batch in batches])
        assert 4 <= is_black.sum() <= 22
        assert len(decoded) == 4 * is_black.sum()
        assert counts[is_black].float().mean() > 1
        assert all(torch.equal(batch["batch_idx"], batch["batch_idx"].sort().values) for batch in batches)
        in_workers = device_loader(dataset, workers=2, pool_share=0)
        assert_same_batches(in_workers.epoch(2), batches)
        in_workers.close()

    def test_albumentations_itself(self, shapes):
        albumentations = pytest.importorskip("albumentations")
        dataset = stock_dataset(shapes)
        dataset.transforms[3] = type(dataset.transforms[3])(transforms=[albumentations.ToGray(p=0.2)])
        images = torch.cat([batch["img"] for batch in device_loader(dataset).epoch(0)])
        assert 4 <= (images.amax(1) == images.amin(1)).flatten(1).all(1).sum() <= 22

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
        stock = build_dataloader(dataset, 4, 0, shuffle=False, device="cpu")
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
        with pytest.raises(UnsupportedError, match=r"^\S+000005.jpg was read as uint8 \(15, 64, 3\)"):
            list(loader.epoch(0))
        loader.close()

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
