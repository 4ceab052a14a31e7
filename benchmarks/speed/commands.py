"""Every other command and endpoint, on a small model and a large one."""

import statistics
import tempfile
from pathlib import Path

import httpx
from benchmarks.speed.bench import SMALL, TINY, Bench, seconds


def measure(bench: Bench) -> None:
    few = bench.subset(bench.flowers, train=30, validation=21, test=10)
    small = _times(bench, TINY, few)
    large = _times(bench, SMALL, bench.flowers)
    print(f"{'Seconds':36} ViT-Ti, 255 photos  ViT-S, 1,400 photos")
    for title in small:
        print(f"{title:36} {small[title]:18.3f} {large[title]:20.3f}")


def _times(bench: Bench, backbone: str, photos: Path) -> dict[str, float]:
    name = bench.model(backbone, "paper", photos)
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        invite, spare = ("--invite", out / "invite"), f"{name}-spare"
        settings = ("--scheme=paper", "--backbone", backbone)
        commands = {
            "list": ("owner", "list"),
            "status": ("owner", "status", name),
            "invite": ("owner", "invite", name, "--out", out / "invite"),
            "invitations": ("owner", "invitations", name),
            "predict the test photos": ("client", "predict", *invite, photos / "test"),
            "encrypt them": ("client", "encrypt", *invite, photos / "test", "--out", out / "sent"),
            "revoke": ("owner", "revoke", name, out / "invite"),
            "evaluate": ("owner", "evaluate", name, photos),
            "report --no-audit": ("owner", "report", name, "--no-audit", "--out", out / "report"),
            "download --decrypt": ("owner", "download", name, "--decrypt", "--out", out / "model"),
            "watermark register": ("owner", "watermark", "register", name, photos),
            "watermark verify": ("owner", "watermark", "verify", name, out / "model"),
            "rollback": ("owner", "rollback", name, "--to=1"),
            "rotate": ("owner", "rotate", name),
            "export-keys": ("owner", "export-keys", name, "--out", out / "keys"),
            "import-keys": ("owner", "import-keys", out / "keys", "--home", out / "home"),
            "train --dry-run": ("owner", "train", photos, "--dry-run", *settings),
            "upload": ("owner", "upload", photos, "--name", spare, *settings),
            "delete": ("owner", "delete", spare),
        }
        times = {title: bench.run(*command) for title, command in commands.items()}
    headers = {"Authorization": f"Bearer {bench.token}"}
    with httpx.Client(base_url=bench.url, headers=headers, trust_env=False) as http:
        own = (f"/v1/models/NAME{part}" for part in ("", "/contents", "/invitations", "/weights"))
        for path in ("/v2/health/ready", "/v2/models/NAME", "/metrics", "/v1/models", *own):
            url = path.replace("NAME", name)
            runs = [seconds(lambda url=url: http.get(url).raise_for_status()) for _ in range(5)]
            times[f"GET {path}"] = statistics.median(runs)
    return times
