"""The `yolo11-fast` command. Modules that need Ultralytics are imported by the commands that use them."""

import click

from yolo11_fast.cli.measuring import bench, calibrate, check, check_training, converge, demo, qualify
from yolo11_fast.cli.running import predict, train, val
from yolo11_fast.verify.known_code import add_code
from yolo11_fast.versions import TORCH_OBSTACLE

MODES = ("train", "val", "predict")


class Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """`yolo` takes its mode anywhere: `detect train data=...`, or `task=detect mode=train data=...`."""
        place = next((index for index, word in enumerate(args) if word.removeprefix("mode=") in MODES), None)
        if place is not None and args[0] not in self.commands:
            args = [args[place].removeprefix("mode="), *args[:place], *args[place + 1 :]]
        return super().parse_args(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Each command's whole first paragraph, which Click would cut off at the end of the line."""
        summaries = {name: (command.help or "").partition("\n\n")[0] for name, command in self.commands.items()}
        with formatter.section("Commands"):
            formatter.write_dl([(name, " ".join(summary.split())) for name, summary in summaries.items()])


@click.group(cls=Commands)
@click.version_option(package_name="yolo11_fast")
@click.pass_context
def main(context: click.Context) -> None:
    """Fused Triton kernels that make YOLO11 train faster on NVIDIA GPUs.

    train, val and predict take what `yolo` takes, as in: yolo11-fast detect train data=coco8.yaml
    """
    if TORCH_OBSTACLE and context.invoked_subcommand not in MODES:
        raise click.ClickException(TORCH_OBSTACLE)


for _command in (train, val, predict, check, check_training, calibrate, bench, qualify, converge, demo, add_code):
    main.add_command(_command)
