"""The `veilvit-owner` command: a thin shell over the Python API."""

from collections.abc import Callable

from veilvit_owner.cli import experiments, keys, local, models, training, watermarks
from veilvit_owner.cli.display import Output
from veilvit_owner.cli.flags import as_command
from veilvit_shared.commands import App


def _add(group: App, panel: str | None, *functions: Callable[..., Output]) -> None:
    for function in functions:
        name = function.__name__.removesuffix("_models").replace("_", "-")
        group.command(name, rich_help_panel=panel)(as_command(function))


app = App(
    "Have an untrusted server fine-tune and serve an image classifier.\n\n"
    "Example: veilvit-owner train photos/ --name flowers"
)
_add(app, "Everyday commands", local.demo, local.audit, training.train, training.add, keys.invite)
_add(app, "Everyday commands", models.list_models, models.status, models.evaluate, models.report)
_add(app, "Managing a model", training.sync, training.forget, training.upload, training.cancel)
_add(app, "Managing a model", models.compare, models.promote, models.rollback, models.download)
_add(app, "Managing a model", models.delete)
_add(app, "Access and ownership", keys.invitations, keys.revoke, keys.rotate, keys.export_keys)
_add(app, "Access and ownership", keys.import_keys)
_add(app, "Research", local.samples, experiments.sweep)

_add(watermark := App("Prove that a model is yours."), None, *watermarks.COMMANDS)
app.add_typer(watermark, name="watermark", rich_help_panel="Access and ownership")
_add(reproduce := App("Check the papers' claims on this machine."), None, *experiments.REPRODUCE)
app.add_typer(reproduce, name="reproduce", rich_help_panel="Research")
