"""The review server, over HTTP. tests/integration/test_review_page.py tests the page in a browser."""

import concurrent.futures
import http.client
import io
import json
import time
import urllib.parse

import numpy as np
import pytest
from PIL import Image

import webseg_jax
from data_prep.datasets.dataset import Record
from data_prep.storage import files
from tests.support.colour_model import BLOCK_MASK, build_colour_model
from tests.support.review_run import write_image_record, write_review_run
from webseg_jax.cli import main
from webseg_jax.pipeline.review_decisions import load_decisions
from webseg_jax.pipeline.review_index import ReviewImage


class Client:
    def __init__(self, server):
        self.url = urllib.parse.urlsplit(server.url)

    def send_request(self, path, body=None, **headers):
        """Returns the status and the body. A header with the value None is omitted."""
        headers = {"Authorization": f"Bearer {self.url.fragment}"} | headers
        headers = {name: value for name, value in headers.items() if value is not None}
        connection = http.client.HTTPConnection(self.url.netloc)
        connection.request("GET" if body is None else "POST", path, body and json.dumps(body), headers)
        with connection.getresponse() as response:
            result = response.status, response.read()
        connection.close()
        return result

    def get_json(self, path):
        status, body = self.send_request(path)
        assert status == 200, body
        return json.loads(body)

    def post_action(self, image_id, action, headers=None, **fields):
        body = {"action": action, "model": build_colour_model().digest, "expected": {}} | fields
        status, response = self.send_request(f"/api/images/{image_id}/decision", body, **headers or {})
        return status, json.loads(response)

    def wait_until_ranked(self):
        progress = self.get_json("/api/progress")
        while progress["ranked_count"] < progress["image_count"] and not progress["error"]:
            time.sleep(0.05)
            progress = self.get_json("/api/progress")
        return progress


@pytest.fixture
def workdir(tmp_directory):
    def write_record(name, mask, tag, **fields):
        return write_image_record(tmp_directory / f"{name}.png", mask, tags=(tag,), **fields)

    red_mask = np.minimum(BLOCK_MASK, 1)
    images = {
        "blocks": write_record("blocks", BLOCK_MASK, "red"),
        "mistagged": write_record("mistagged", red_mask, "blue"),
        "masked": ReviewImage(write_record("masked", 2 * red_mask, "green"), has_true_mask=True),
        "filtered": ReviewImage(write_record("filtered", 3 * red_mask, "blue", rejection_reason="odd"), True),
        "broken": Record("broken.png", files.Blob("missing"), rejection_reason="unreadable"),
    }
    return write_review_run(tmp_directory / "run", images)


@pytest.fixture
def client(workdir):
    with webseg_jax.review(workdir, allow_code=True) as server:
        yield Client(server)


def list_ids(client, query):
    return [image["id"] for image in client.get_json(f"/api/images?{query}")["images"]]


def test_images_are_grouped_and_least_certain_first(client, workdir):
    assert client.wait_until_ranked()["error"] == ""
    first, *others = list_ids(client, "view=training")
    assert (first, set(others)) == ("mistagged", {"blocks", "masked"})
    assert list_ids(client, "class=1") == ["blocks"]
    assert list_ids(client, "view=rejected&class=3") == ["filtered"]
    assert list_ids(client, "view=rejected&class=0") == ["broken"]
    with webseg_jax.review(workdir) as server:  # It cannot load the model, so the order is the stored one.
        assert list_ids(Client(server), "")[0] == "mistagged"


def test_accepted_mask_is_prediction_restricted_to_tags(client, workdir):
    _, image = client.post_action("blocks", "retag", tags=["green", "blue"])
    _, image = client.post_action("blocks", "accept", expected=image["decision"])
    stored_mask = np.asarray(Image.open(workdir / "review" / image["decision"]["mask"]))
    assert image["tags"] == ["green", "blue"]
    assert 1 not in stored_mask
    assert (stored_mask == np.where(BLOCK_MASK == 1, 0, BLOCK_MASK)).mean() > 0.95
    with webseg_jax.review(workdir) as server:  # It cannot load the model, so it draws the stored mask.
        status, jpeg = Client(server).send_request("/api/images/blocks/overlay/large")
    assert (status, Image.open(io.BytesIO(jpeg)).size) == (200, BLOCK_MASK.shape[::-1])


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Authorization": None}, 401),
        ({"Authorization": "Bearer "}, 401),
        ({"Authorization": "Bearer wröng"}, 401),
        ({"Host": "site.example"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
        ({"Origin": "http://site.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_unauthorized_request_reads_and_changes_nothing(headers, expected_status, client, workdir):
    assert client.post_action("blocks", "drop", headers)[0] == expected_status
    assert client.send_request("/api/images/blocks/photo/small", **headers)[0] == expected_status
    assert load_decisions(workdir) == {}
    assert client.post_action("blocks", "drop")[0] == 200


def test_server_serves_only_unchanged_images_of_run(client, tmp_directory):
    assert client.url.hostname == "127.0.0.1"
    for path in ("/../model/model.json", "/model/model.json", "/api/images/..%2Fblocks.png/photo/small"):
        assert client.send_request(path)[0] == 404
    assert client.send_request("/api/images/blocks/photo/small")[0] == 200
    (tmp_directory / "blocks.png").write_bytes((tmp_directory / "masked.png").read_bytes())
    status, body = client.send_request("/api/images/blocks/photo/small")
    assert status == 400 and b"has changed since the run" in body


@pytest.mark.parametrize(
    ("image_id", "action", "fields", "message"),
    [
        ("blocks", "retag", {"tags": ["zebra"]}, "zebra"),
        ("blocks", "retag", {}, "tags"),
        ("blocks", "erase", {}, "unknown action"),
        ("blocks", "replace", {"decision": {"mask": "../model/model.json", "classes": ["a"]}}, "mask is"),
        ("blocks", "drop", {"model": "another"}, "a new run"),
        ("broken", "restore", {}, "unreadable"),
        ("masked", "accept", {}, "has a true mask"),
    ],
)
def test_invalid_change_is_refused(image_id, action, fields, message, client, workdir):
    status, body = client.post_action(image_id, action, **fields)
    assert status in (400, 409) and message in body["error"]
    assert load_decisions(workdir) == {}


def test_concurrent_servers_lose_no_decision(tmp_directory):
    record = write_image_record(tmp_directory / "a.png")
    workdir = write_review_run(tmp_directory / "run", {str(index): record for index in range(12)})
    with webseg_jax.review(workdir) as first, webseg_jax.review(workdir) as second:
        clients = Client(first), Client(second)
        with concurrent.futures.ThreadPoolExecutor(6) as pool:
            # Each image gets one request from each server, of which only the earlier can succeed.
            results = pool.map(lambda index: clients[index % 2].post_action(index // 2, "drop"), range(24))
            assert sorted(status for status, _ in results) == [200] * 12 + [409] * 12
    assert len(load_decisions(workdir)) == 12


def test_server_opens_new_run(client, workdir, tmp_directory):
    write_review_run(workdir, {"new": write_image_record(tmp_directory / "new.png")})
    assert list_ids(client, "") == ["new"]


def test_server_imports_model_code_only_if_allowed(workdir):
    with webseg_jax.review(workdir) as server:
        assert "--allow-code" in Client(server).wait_until_ranked()["error"]


def test_review_reports_invalid_arguments(client, workdir, tmp_directory, capsys):
    assert main(["review", str(tmp_directory)]) == 2
    assert "no finished run" in capsys.readouterr().err
    assert main(["review", str(workdir), "--port", str(client.url.port)]) == 2
    assert "set another --port" in capsys.readouterr().err
