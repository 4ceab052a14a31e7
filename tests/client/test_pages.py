"""The gateway's page and the owner's reports in Chromium, and what `predict` prints."""

import csv
import io
import re
import shutil
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.request import urlopen

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from skimage import data

from parties import COLOURS, TINY, Party, gateway, wiretap, write_photos
from veilvit_client import Prediction
from veilvit_owner import Options, Reporter
from veilvit_owner.audit import jigsaw, run
from veilvit_owner.data.listing import Labelled
from veilvit_owner.keystore.plan import parse_path
from veilvit_owner.reports import model_report
from veilvit_owner.workflow import evaluation
from veilvit_shared.errors import InputError

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
CLASSES = {"=1+1": (200, 50, 50), "<b>bold": (50, 70, 210)}
PHONE = {"viewport": {"width": 375, "height": 700}, "is_mobile": True, "has_touch": True}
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
def opened(url, **device):
    """Yields a page that must load nothing from elsewhere, and report no error."""
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=quiet).new_page(**device)
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
        page.goto(url)
        yield page
        assert all(each.startswith((url.partition("#")[0], "data:", "blob:")) for each in requests)
        assert errors == []


@pytest.fixture(scope="module")
def ui(server, owner, folder):
    """The page's link, and all that passes between the gateway and the server."""
    with wiretap(server.url) as (url, traffic):
        owner.invite("odd", folder / "tapped", server_url=url)
        with gateway(folder, "ui", "--invite=tapped", "--no-browser") as (url, token):
            yield f"{url}/#{token}", traffic


@needs_chromium
def test_the_page_shows_each_photo_beside_exactly_what_was_sent(ui, folder):
    url, traffic = ui
    (folder / "broken.jpg").write_bytes(b"")
    with opened(url) as page:
        expect(page.locator("#drop")).to_be_visible()
        page.set_input_files(
            "#photos", [folder / "photos/test/<b>bold/<i>stray.jpg", folder / "broken.jpg"]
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


@needs_chromium
def test_the_page_is_of_no_use_without_the_token(ui):
    url, _, token = ui[0].partition("#")
    with opened(url, **PHONE) as page:
        expect(page.locator("#trouble")).to_contain_text("needs the gateway's token")
        assert token not in page.content()
        page.fill("#token", token)
        page.click("text=Open >> nth=-1")
        expect(page.locator("#camera")).to_be_visible()
        assert page.get_attribute("#camera input", "capture") == "environment"


@needs_chromium
def test_a_folder_is_counted_and_its_answers_outlast_a_reload(invitation, tmp_path):
    invitation.save(tmp_path / "invitation")
    write_photos(ward := tmp_path / "ward", 2, seed=5)
    (ward / "notes.txt").write_text("not a photo")
    Image.fromarray(data.astronaut()).save(ward / "stranger.png")
    with (
        gateway(tmp_path, "ui", "--invite=invitation", "--no-browser") as link,
        opened("/#".join(link)) as page,
    ):
        expect(page.locator("#drop")).to_be_visible()
        page.set_input_files("#folder", ward)
        expect(page.locator("#count")).to_have_text(
            "7 of 7 answered. Other files skipped: 1", timeout=60_000
        )
        assert "#" not in page.url
        page.reload()
        expect(page.locator("#count")).to_have_text("7 of 7 answered")
        expect(page.locator("#about")).to_contain_text("served")
        expect(page.locator("article:has(.unfamiliar:visible) h2")).to_have_text(
            ["ward/stranger.png"]
        )
        with page.expect_download() as download:
            page.click("#save")
        rows = list(csv.DictReader(io.StringIO(download.value.path().read_text("utf-8-sig"))))
    labels = sorted((row["label"], row["familiar"]) for row in rows)
    assert labels == [("", "unfamiliar"), *sorted(2 * [(name, "familiar") for name in COLOURS])]


@needs_chromium
def test_the_page_rides_out_an_absent_server_and_explains_a_revocation(server, owner, folder):
    photos, away = sorted(folder.glob("photos/train/=1+1/*"))[:4], threading.Event()
    with wiretap(server.url, cut=away) as (url, _):
        invitation = owner.invite("odd", folder / "fickle", server_url=url)
        with (
            gateway(folder, "ui", "--invite=fickle", "--no-browser") as (url, token),
            opened(f"{url}/#{token}") as page,
        ):
            away.set()
            expect(page.locator("#drop")).to_be_visible()
            page.set_input_files("#photos", photos[:1])
            expect(page.locator("#trouble")).to_contain_text(
                "The server can't be reached", timeout=30_000
            )
            page.click("#cancel")
            expect(page.locator("article")).to_contain_text("Cancelled")
            page.set_input_files("#photos", photos)
            expect(page.locator("#trouble")).to_contain_text("when it is back", timeout=30_000)
            away.clear()
            expect(page.locator("#count")).to_have_text(
                "4 of 5 answered, 1 without an answer", timeout=60_000
            )
            expect(page.locator("#trouble")).to_be_hidden()
            owner.revoke("odd", invitation.id)
            page.set_input_files("#photos", photos[:1])
            refused = page.locator("article").first
            expect(refused).to_contain_text("Ask the owner for a new invitation", timeout=30_000)
            expect(refused).not_to_contain_text("operator")


@needs_chromium
def test_the_report(owner, folder, monkeypatch):
    small = {"neighbour_steps": 10, "placement_steps": 10, "solver": jigsaw.Effort(10, 1000)}
    monkeypatch.setattr(run, "QUICK", run.QUICK._replace(**small, bursts=1))
    owner.report("odd", report := folder / "report.html")
    with opened(report.as_uri()) as page:
        expect(page.locator(".verdict").first).to_contain_text("75.0% right on 4 test photos")
        expect(page.locator("#classes tbody th")).to_have_text(["<b>bold", "=1+1"])
        shown = ["66.7%", "100.0%", "100.0%", "100.0%", "50.0%", "66.7%"]
        expect(page.locator("#classes td:not(:last-child) b")).to_have_text(shown)
        expect(page.locator(".matrix td")).to_have_text(["2", "1", "0", "1"])
        expect(page.locator(".mistakes figure")).to_contain_text("<i>stray.jpg")
        expect(page.locator("svg")).to_have_count(2)
        verdict = page.locator(".verdict").last
        expect(verdict).to_contain_text("neighbouring tiles")
        expect(verdict).not_to_have_css("border-left-width", "0px")
        expect(page.locator("#next-step")).to_contain_text("your own machine")
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert report.stat().st_mode & 0o777 == 0o600
    owner.report("odd", report, folder / "photos" / "train", audit=False)
    assert "of which 12 were uploaded" in report.read_text()
    with pytest.raises(InputError, match="already exists"):
        owner.report("odd", folder / "invitation", audit=False)


@needs_chromium
def test_a_report_after_a_rollback_and_a_lost_photo(owner, tmp_path):
    photos = write_photos(tmp_path / "photos", 4)
    owner.train(photos, name="rolled", options=Options(backbone=TINY, patch_size=32), epochs=1)
    owner.train(name="rolled", epochs=2)
    owner.rollback("rolled")
    lost, *kept = [p for p in owner.home.plan("rolled").photos if p.split == "validation"]
    parse_path(lost.paths[0]).unlink()
    owner.report("rolled", report := tmp_path / "report.html", audit=False)
    with opened(report.as_uri()) as page:
        expect(page.locator("body")).to_contain_text("epoch 1, which was kept")
        expect(page.locator(".verdict")).to_contain_text(f"on {len(kept)} validation photos")
        expect(page.locator(".verdict")).to_contain_text("1 more was left out")
        expect(page.locator("#left-out + ul")).to_contain_text(parse_path(lost.paths[0]).name)
    assert owner.evaluate("rolled", photos).images == len(kept)


BROKEN_WORDS = """() => [...document.querySelectorAll("table, figcaption > b")].flatMap((part) => {
  const texts = document.createTreeWalker(part, NodeFilter.SHOW_TEXT), broken = [];
  for (let text; (text = texts.nextNode()); ) for (const word of text.data.matchAll(/[\\w.%]+/g)) {
    const range = new Range();
    range.setStart(text, word.index), range.setEnd(text, word.index + word[0].length);
    if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) broken.push(word[0]);
  }
  return broken;
})"""


@needs_chromium
@pytest.mark.parametrize("count", [5, 12, 40, 1000])
def test_a_report_is_readable_with_any_number_of_classes(owner, folder, tmp_path, count):
    names = ["ورد أحمر", *(f"adenocarcinoma of the left lower lobe {n}" for n in range(1, count))]
    photo, random = next(folder.rglob("patient*.jpg")), np.random.default_rng(0)
    labels = np.arange(count).repeat(2)
    scores = np.eye(count, dtype=np.float32)[np.where(np.arange(2 * count) % 3, labels, 0)]
    client = SimpleNamespace(
        invitation=SimpleNamespace(classes=names),
        predict_many=lambda photos, top: (
            Prediction.from_logits(9 * row + random.random(count), names, 5, 1, True)
            for row in scores
        ),
    )
    tested = evaluation.Tested(None, [Labelled(photo, names[label]) for label in labels])
    answers, model = evaluation.answer(client, tested.photos, Reporter()), owner.status("odd")
    keys = owner.home.keys("odd").model_copy(update={"classes": names})
    html = model_report._page(model, model.version(), keys, tested, answers, {"audit": None})
    (report := tmp_path / "report.html").write_text(html)
    with opened(report.as_uri()) as page:
        for width in (1200, 375):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate(BROKEN_WORDS) == []
        expect(page.locator(".matrix" if count <= 12 else "#confusions")).to_contain_text(names[0])
        caption = page.locator("#mislabelled figcaption").first
        expect(caption.locator("bdi").nth(1)).to_have_text(names[0])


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
