"""The `veilvit-owner` command."""

import typer

from veilvit_owner.cli.commands import experiments, keys, local, models, training, watermarks
from veilvit_owner.cli.flags import with_groups

app = typer.Typer(
    help="Have an untrusted server fine-tune and serve an image classifier.\n\n"
    "Example: veilvit-owner train photos/ --name flowers",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

for panel, commands in {
    "Training": (training.train, training.upload, training.add, training.cancel),
    "Models": (
        models.list_models,
        models.status,
        models.evaluate,
        models.report,
        models.download,
        models.rollback,
        models.delete,
    ),
    "Invitations and keys": (
        keys.invite,
        keys.invitations,
        keys.revoke,
        keys.rotate,
        keys.export_keys,
        keys.import_keys,
    ),
    "Without a server": (local.audit, experiments.sweep, local.demo, local.samples),
}.items():
    for command in commands:
        name = command.__name__.removesuffix("_models").replace("_", "-")
        app.command(name, rich_help_panel=panel)(with_groups(command))

watermark = typer.Typer(help="Prove that a model is yours.", no_args_is_help=True)
app.add_typer(watermark, name="watermark", rich_help_panel="Invitations and keys")
for step in (watermarks.register, watermarks.verify, watermarks.export):
    watermark.command()(with_groups(step))

reproduce = typer.Typer(help="Check the papers' claims on this machine.", no_args_is_help=True)
app.add_typer(reproduce, name="reproduce", rich_help_panel="Without a server")
for each in (
    experiments.table1,
    experiments.figure4,
    experiments.adversarial,
    experiments.watermark,
):
    reproduce.command()(each)
