"""The client's page and the owner's report in Chromium, and what `predict` prints."""

import csv
import io
import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

import httpx
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from parties import TINY, Party, wiretap, write_photos
from veilvit_owner import Options
from veilvit_owner.audit import jigsaw, run
from veilvit_shared.errors import InputError

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
CLASSES = {"=1+1": (200, 50, 50), "<b>bold": (50, 70, 210)}
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")


@pytest.fixture(scope="module")
def folder(owner, tmp_path_factory):
    """Holds a model's photos and invitation. One of its test photos is in the wrong class."""
    folder = tmp_path_factory.mktemp("pages")
    write_photos(folder / "photos" / "train", 6, classes=CLASSES)
    test = write_photos(folder / "photos" / "test", 2, seed=1, classes=CLASSES)
    next(test.glob("=1+1/*")).rename(test / "<b>bold" / "<i>stray.jpg")
    owner.train(folder / "photos", name="odd", options=Options(backbone=TINY), epochs=2)
    owner.invite("odd", folder / "invitation")
    return folder


@contextmanager
def opened(url):
    """Yields a page that must load nothing from elsewhere, and report no error."""
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=quiet).new_page()
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
        page.goto(url)
        yield page
        assert all(each.startswith((url, "data:")) for each in requests)
        assert errors == []


@pytest.fixture(scope="module")
def ui(server, owner, folder):
    """The page's address, and all that passes between its client and the server."""
    with wiretap(server.url) as (url, traffic):
        owner.invite("odd", folder / "tapped", server_url=url)
        with Party("client", folder).start("ui", "--invite=tapped", "--no-browser") as process:
            try:
                yield re.search(r"http\S+", process.stdout.readline())[0], traffic
            finally:
                process.kill()


@needs_chromium
def test_the_page_shows_each_photo_beside_exactly_what_was_sent(ui, folder):
    url, traffic = ui
    (folder / "broken.jpg").write_bytes(b"")
    with opened(url) as page:
        page.set_input_files(
            "input", [folder / "photos/test/<b>bold/<i>stray.jpg", folder / "broken.jpg"]
        )
        good, bad = page.locator("article").all()
        expect(bad).to_contain_text("It is empty", timeout=60_000)
        expect(good.locator("h2")).to_have_text("<i>stray.jpg")
        expect(good.locator(".name")).to_have_text(["=1+1", "<b>bold"])
        expect(good).to_contain_text(re.compile(r"Version 1\. .*\d+ ms for the server"))
        expect(page.locator("#about")).to_contain_text("in mosaic")
        with urlopen(good.locator(".sent").get_attribute("src")) as picture:
            shown = np.asarray(Image.open(picture))
        tiles = shown.reshape(12, 16, 12, 16, 3).transpose(0, 2, 4, 1, 3)
        assert any(tiles.tobytes() in stream for stream in traffic)
        dropped = page.evaluate_handle(
            "() => { const d = new DataTransfer(); d.items.add(new File(['x'], 'x')); return d }"
        )
        page.dispatch_event("#drop", "drop", {"dataTransfer": dropped})
        expect(page.locator("article").first).to_contain_text("not an image", timeout=60_000)


def test_the_page_answers_no_other_site_or_host(ui, folder):
    url, photo = ui[0], next(folder.rglob("patient*.jpg")).read_bytes()
    with httpx.Client(base_url=url, trust_env=False) as http:
        page = http.get("/")
        assert "frame-ancestors 'none'" in page.headers["Content-Security-Policy"]
        secret = {"X-Page-Secret": re.search(r'nonce="(\w+)"', page.text)[1]}
        assert http.post("/classify", content=photo, headers=secret).status_code == 200
        rebound = {"Host": f"elsewhere.invalid:{httpx.URL(url).port}"}
        assert http.get("/", headers=rebound).status_code == 403
        assert http.get("/about").status_code == 403
        for headers in ({}, secret | rebound, secret | {"Origin": "http://elsewhere.invalid"}):
            assert http.post("/classify", headers=headers).status_code == 403


@pytest.mark.skipif(os.getuid() or not Path("/proc/net/tcp").exists(), reason="needs root on Linux")
def test_the_page_answers_no_other_account(ui):
    port = httpx.URL(ui[0]).port
    ask = (
        f"exec 3<>/dev/tcp/127.0.0.1/{port}; printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3; head -c 8 <&3"
    )
    replies = [
        subprocess.run(["bash", "-c", ask], user=user, cwd="/", capture_output=True).stdout
        for user in (0, "nobody")
    ]
    assert replies == [b"HTTP/1.0", b""]


@needs_chromium
def test_the_report(owner, folder, monkeypatch):
    small = {"neighbour_steps": 10, "placement_steps": 10, "solver": jigsaw.Effort(10, 1000)}
    monkeypatch.setattr(run, "QUICK", run.QUICK._replace(**small, bursts=1))
    owner.report("odd", report := folder / "report.html")
    with opened(report.as_uri()) as page:
        expect(page.locator(".verdict").first).to_contain_text("75.0% right on 4 test photos")
        rows = [row.split("\t") for row in page.locator("#classes tr").all_inner_texts()[1:]]
        assert rows == [["<b>bold", "3", "100.0%", "66.7%"], ["=1+1", "1", "50.0%", "100.0%"]]
        expect(page.locator(".matrix td")).to_have_text(["2", "1", "0", "1"])
        expect(page.locator(".mistakes figure")).to_contain_text("<i>stray.jpg")
        expect(page.locator("svg")).to_be_visible()
        expect(page.locator(".verdict").last).to_contain_text("neighbouring tiles")
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert report.stat().st_mode & 0o777 == 0o600
    owner.report("odd", report, folder / "photos" / "train", audit=False)
    assert "of which 12 were uploaded" in report.read_text()
    with pytest.raises(InputError, match="already exists"):
        owner.report("odd", folder / "invitation", audit=False)


def test_names_stay_text_in_every_format(folder):
    shutil.copy(next(folder.glob("photos/train/=1+1/*")), folder / "@sum;=2.jpg")
    client, query = Party("client", folder), ("predict", "--invite=invitation", "@sum;=2.jpg")
    result = client.run(*query, "+absent.jpg", "--csv")
    good, bad = csv.DictReader(io.StringIO(result.stdout))
    assert (good["file"], good["label"], good["label_2"]) == ("'@sum;=2.jpg", "'=1+1", "<b>bold")
    assert float(good["confidence"]) + float(good["confidence_2"]) == pytest.approx(1, abs=1e-5)
    assert (result.returncode, bad["file"], "No such file" in bad["error"]) == (
        1,
        "'+absent.jpg",
        True,
    )
    assert client.json(*query)["label"] == "=1+1"
    assert re.fullmatch(
        r"@sum;=2.jpg  =1\+1 \S+%  <b>bold \S+%  \(version 1\)\n", client.run(*query).stdout
    )
