"""The console in Chromium, connected to the operator service of a real server."""

import json
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect

from skymend.api.console import console
from skymend.simulation.loopback import LoopbackFleet
from skymend_client.drone.enrolment import join_fleet
from skymend_client.state.home import DroneHome
from skymend_client.training.dataset import scan
from skymend_common.model.labels import Label
from skymend_common.model.model import Model
from skymend_common.model.recipe import MaskRecipe, Recipe
from skymend_common.training.scores import summarize_scores
from skymend_common.utils.errors import InputError
from skymend_server.operator.client import Operator
from skymend_server.service import Server
from skymend_server.state.registry import ModelRecord
from skymend_server.state.runs import RunPlan
from tests.support.browser import LAPTOP_VIEWPORT, TABLET_VIEWPORT, has_horizontal_overflow
from tests.support.errors import raises_error
from tests.support.stub_fleet import StubFleet
from tests.support.tcp_proxy import TcpProxy

SAMPLE_MODEL_PATH = Path(__file__).parents[2] / "common" / "model" / "model-format-1" / "turned.model"
PHONE_VIEWPORT = {"width": 360, "height": 740}
MARKUP = '<img src=x onerror="alert(1)">'


@pytest.fixture
def exit_stack():
    with ExitStack() as exit_stack:
        yield exit_stack


@pytest.fixture
def open_console(page, exit_stack):
    """Return a function that opens the console of a server home. The page unloads before the console stops."""

    def open_page(home, enrolment_key=None, view=""):
        served_page = exit_stack.enter_context(console(home.directory, enrolment_key=enrolment_key))
        exit_stack.callback(page.goto, "about:blank")
        page.goto(served_page.address + view)
        return served_page

    return open_page


def click_button(page, name):
    scope = page.get_by_role("dialog") if page.get_by_role("dialog").count() else page
    scope.get_by_role("button", name=name, exact=True).first.click()


def trigger_refresh(page):
    """A visibility change polls immediately, which avoids waiting for the poll interval."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def assert_no_overflow(page):
    for viewport in (PHONE_VIEWPORT, TABLET_VIEWPORT, LAPTOP_VIEWPORT):
        page.set_viewport_size(viewport)
        # The plots follow a ResizeObserver, which runs in the next frame.
        page.evaluate("new Promise(resolve => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
        assert not has_horizontal_overflow(page)
        for button in page.locator("td button:visible").all():  # A table may scroll, but must not hide its actions.
            box = button.bounding_box()
            assert box["x"] + box["width"] <= viewport["width"]


def assert_form_error(page, reason):
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(reason)
    assert all("400" in error for error in page.errors)
    page.errors.clear()


def test_console_trains_twice_and_rolls_back(page, exit_stack, open_console, town_data, tmp_path):
    examples = [example for example in scan([town_data]) if example.object == "roof"]
    settings = {"masks": MaskRecipe(steps=0), "surfaces": {"views": 6, "rounds": 3}, "transformer_images": 0}
    recipe = Recipe.preset("fast", held_out=0.3, meta_rounds=0, fbls_rounds=3, components=16, **settings)
    fleet = exit_stack.enter_context(
        LoopbackFleet(tmp_path, [examples[index::3] for index in range(3)], recipe, automatic=False)
    )
    fleet.serve_in_background()
    open_console(fleet.server.home)
    training = page.locator("#training")
    operator = Operator(fleet.server.home.directory)
    expect(training).to_contain_text(re.compile("Automatic training is off.*Press Start training"))
    for version in (1, 2):
        click_button(page, "Start training")
        expect(training).to_contain_text(f"Model {version} was promoted")
    latest_model = operator.models()[0]
    curves = latest_model["metrics"]["curves"]
    for view, card in (("Fleet", "#run-curves"), ("Models", "#model-curves")):
        page.get_by_role("link", name=view, exact=True).click()
        for stage, title in (("surfaces", "surfaces"), ("FBLS", "FBLS roof")):
            page.locator(f"button[data-stage={stage}]:visible").click()
            legend_value = page.locator(f"{card} figure", has_text="Loss").locator(".u-value").last
            assert float(legend_value.inner_text()) == pytest.approx(curves[title]["loss"][-1], rel=0.01, abs=1e-5)
        assert_no_overflow(page)
    expect(page.locator("#version-2")).to_contain_text(f"Current{latest_model['balanced_accuracy']:.1%}")
    cells = page.locator(".confusion").first.locator("tbody td:not(.recall)")
    expect(cells).to_have_text([str(count) for row in latest_model["scores"]["confusion"]["counts"] for count in row])

    click_button(page, "Roll back: model 1")
    click_button(page, "Cancel")
    assert operator.status()["current_model"] == 2
    click_button(page, "Roll back: model 1")
    click_button(page, "Make current")
    expect(page.locator("#version-2")).to_contain_text("Rolled back")
    assert operator.status()["current_model"] == 1
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert Model.load(download.value.path()).lineage["version"] == 1

    page.get_by_role("link", name="Activity").click()
    page.get_by_role("searchbox").fill("Operator rolled")
    expect(page.locator("#events tbody tr")).to_have_text([re.compile("rolled back to model1$")])


def test_console_manages_fleet_through_forwarded_port(page, exit_stack, tmp_path):
    fleet = exit_stack.enter_context(StubFleet(tmp_path, 1, objects=["roof"]))
    batches = fleet.home.batches
    for key in "abc":
        batches.add_batch(key, ["north-1", "north-2", "north-3"], {"roof/intact": 12, MARKUP: 10}, 0.15)
    for batch_id in (2, 3):
        batches.set_state(batch_id, "quarantined", f"its {MARKUP} looks like the road of the other batches")
    record_fields = {"created": "2026-01-01T00:00:00+00:00", "cohort": [], "rounds": 1, "seconds": 1, "note": ""}
    for version in (1, 2):
        record = ModelRecord(version=version, parent=version - 1, promoted=True, scores={}, metrics={}, **record_fields)
        fleet.home.registry.add_model(Model.load(SAMPLE_MODEL_PATH), record)
    address = urlsplit(exit_stack.enter_context(console(fleet.home.directory)).address)
    proxy = exit_stack.enter_context(TcpProxy(address.port))
    exit_stack.callback(page.goto, "about:blank")
    page.goto(address._replace(netloc=proxy.address.replace("127.0.0.1", "localhost")).geturl())
    page.set_viewport_size(PHONE_VIEWPORT)

    click_button(page, "Add an object")
    page.get_by_label("Name").fill("damaged")
    click_button(page, "Add")
    assert_form_error(page, "not a valid object name")
    page.get_by_label("Name").fill("Fence")
    click_button(page, "Add")
    expect(page.locator("#objects li b")).to_have_text(["roof", "fence"])

    page.get_by_role("link", name="Review the batches").click()
    expect(page.locator("#batch-2")).to_contain_text(f"QuarantinedIts {MARKUP} looks like")
    for label, batch_id, state in (("Accept", 2, "Active"), ("Drop", 3, "Dropped")):
        click_button(page, f"{label} batch {batch_id}")
        click_button(page, label)
        expect(page.locator(f"#batch-{batch_id} .badge")).to_have_text(state)
    assert [batch.state for batch in batches.list_batches()] == ["active", "active", "dropped"]
    assert_no_overflow(page)

    page.get_by_role("link", name="Models").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert Model.load(download.value.path()).lineage["version"] == 2
    click_button(page, "Roll back: model 1")
    fleet.home.registry.get_model_path(1).unlink()
    click_button(page, "Make current")
    assert_form_error(page, "the file of model 1 is missing")
    assert fleet.home.registry.get_current_version() == 2
    click_button(page, "Cancel")
    fleet.home.registry.get_model_path(2).unlink()
    page.get_by_role("link", name="Fleet", exact=True).click()
    expect(page.locator("#notices")).to_contain_text("The file of model 2 is missing")

    plan_fields = {"start_time": datetime.now(UTC), "cohort": [], "objects": [], "recipe": {}, "backbone_digest": ""}
    fleet.home.runs.open_run(RunPlan(run_id="stalled", **plan_fields))
    trigger_refresh(page)
    click_button(page, "Cancel run")
    click_button(page, "End the run")
    expect(page.get_by_role("button", name="Cancel run")).to_have_count(0)
    assert fleet.home.runs.get_last_ended_run().is_cancelled


def test_console_shows_live_phase_and_preserves_focus(page, exit_stack, open_console, tmp_path):
    gates = {"train.upload": threading.Event(), "train.unmask": threading.Event()}

    def wait_at_gate(message, handle_message):
        if fleet.server.status.is_running and (gate := gates.get(message.metadata.message_type)):
            gate.wait(120)
        return handle_message(message)

    fleet = exit_stack.enter_context(StubFleet(tmp_path, 3))
    for name in fleet.names:
        fleet.start_thread(name, wait_at_gate)
    fleet.wait_for_all_drones()
    fleet.seal_batch()
    fleet.server.status.begin_run("run")
    aggregation = exit_stack.enter_context(ThreadPoolExecutor()).submit(fleet.aggregate_vectors, 100_000)
    for gate in gates.values():
        exit_stack.callback(gate.set)
    open_console(fleet.home)
    phase = page.locator(".phases [aria-current]")
    revoke_button = page.get_by_role("button", name="Revoke d001")
    expect(phase).to_have_text("Upload")
    expect(page.locator("#training")).to_contain_text("over 3 drones")
    expect(page.get_by_role("button", name="Start training")).to_be_disabled()
    revoke_button.focus()
    gates["train.upload"].set()
    expect(phase).to_have_text("Unmask")
    expect(page.locator("#drone-d001")).to_contain_text(f"{fleet.server.grid.received_bytes['d001'] / 1e6:.1f} MB")
    expect(revoke_button).to_be_focused()
    assert_no_overflow(page)
    gates["train.unmask"].set()
    aggregation.result()


def test_console_invites_and_revokes_drone(page, exit_stack, open_console, tmp_path):
    fleet = exit_stack.enter_context(StubFleet(tmp_path, 0))
    open_console(fleet.home, fleet.enrolment_key_path, "#models")
    expect(page.locator("#versions")).to_contain_text("No model yet")
    page.get_by_role("link", name="See what training waits for").click()
    expect(page.locator("#drones")).to_contain_text("No drones yet")
    assert_no_overflow(page)

    click_button(page, "Invite a drone")
    page.keyboard.insert_text(MARKUP)
    page.keyboard.press("Enter")
    assert_form_error(page, f"'{MARKUP}' is not a valid drone name")
    page.get_by_label("Name").fill(" north-1 ")
    page.keyboard.press("Enter")
    with page.expect_download() as download:
        page.get_by_role("link", name="Save as a file").click()
    assert download.value.suggested_filename == "north-1.invitation"
    invitation = download.value.path().read_text()
    page.keyboard.press("Escape")
    expect(page.locator("textarea")).to_have_count(0)
    row = page.locator("#drone-north-1")
    expect(row).to_contain_text("Invited")

    click_button(page, "Withdraw north-1")
    join_fleet(DroneHome(tmp_path / "north-1"), invitation)
    trigger_refresh(page)
    expect(row).to_contain_text("Offline")
    click_button(page, "Withdraw")
    assert_form_error(page, "north-1 has joined the fleet meanwhile")
    click_button(page, "Cancel")
    expect(row).to_contain_text(f"{fleet.home.members.get_active_fingerprints()['north-1']}Offline")
    click_button(page, "Revoke north-1")
    expect(page.get_by_role("dialog")).to_contain_text("That leaves 0 drones, and training needs 3")
    click_button(page, "Revoke")
    expect(row).to_contain_text("Revoked")
    assert not fleet.home.members.get_active_fingerprints()


def test_console_confirms_privacy_spend_and_shows_blocked_reason(page, exit_stack, open_console, tmp_path):
    fleet = exit_stack.enter_context(StubFleet(tmp_path, 3, epsilon_per_run=4, epsilon_budget=5))
    fleet.home.runs.record_noise("earlier", 1.2)
    server_thread = threading.Thread(target=fleet.server.serve_forever)
    server_thread.start()
    exit_stack.callback(server_thread.join)
    exit_stack.callback(fleet.server.stop)
    open_console(fleet.home)
    operator = Operator(fleet.home.directory)
    expect(page.locator("#figures")).to_contain_text(f"ε {operator.status()['privacy']['epsilon_spent']:.2f} of 5")
    click_button(page, "Start training")
    expect(page.get_by_role("dialog")).to_contain_text("Spend privacy on a run?")
    assert "asked for training" not in [event["action"] for event in operator.audit()]
    click_button(page, "Start training")
    expect(page.locator("#training")).to_contain_text(
        re.compile("no new model.*over epsilon_budget of 5.*epsilon_per_run")
    )


def test_console_reports_stale_state_when_server_stops(page, exit_stack, open_console, tmp_path):
    home = StubFleet(tmp_path, 0).home
    pending_routes = []
    page.route("**/api/state*", pending_routes.append)
    open_console(home)
    expect(page.locator("#loading")).to_contain_text("Connecting to the server")
    page.unroute("**/api/state*")
    trigger_refresh(page)
    error_banner = page.locator("#error")
    expect(error_banner).to_contain_text("start it with skymend server start")
    expect(page.locator("#loading")).to_contain_text("Waiting for the server")
    with Server(home):
        trigger_refresh(page)
        expect(page.locator("#drones")).to_contain_text("No drones yet")
        expect(error_banner).to_be_hidden()
    trigger_refresh(page)
    expect(error_banner).to_contain_text("This page was last updated")
    expect(page.get_by_role("button", name="Start training")).to_be_disabled()
    assert_no_overflow(page)
    click_button(page, "Invite a drone")
    page.get_by_label("Name").fill("north-1")
    click_button(page, "Invite")
    assert_form_error(page, "give its path with --enrolment-key")


def test_console_renders_edge_case_models_and_escapes_text(page, exit_stack, open_console, tmp_path, monkeypatch):
    objects = [MARKUP, *(f"object {number}" for number in range(49))]
    counts = np.zeros((50, 151))
    counts[range(50), range(0, 150, 3)] = 10
    counts[[0, 49], -1] = 5
    scores = summarize_scores(
        {"confusion": counts, "calibration": np.zeros((3, 1))}, list(map(Label, objects)), objects
    )
    private_scores = {"pictures": 40, "balanced_accuracy": 0.78, "margin": 0.09, "recall": {"roof": 0.78}}
    metrics = {"pictures": dict.fromkeys(objects, 10), "curves": {f"FBLS {MARKUP}": {"loss": [0.5]}}}
    common_fields = {"created": "2026-01-01T00:00:00+00:00", "cohort": ["a", "b", "c"], "rounds": 9, "seconds": 9}
    records = [
        ModelRecord(version=3, parent=1, promoted=False, note="", scores=private_scores, metrics={}, **common_fields),
        ModelRecord(version=2, parent=1, promoted=False, note=MARKUP, scores=scores, metrics=metrics, **common_fields),
        ModelRecord(version=1, parent=0, promoted=True, note="", scores={"pictures": 0}, metrics={}, **common_fields),
    ]
    fleet = exit_stack.enter_context(StubFleet(tmp_path, 0))
    monkeypatch.setattr(fleet.home.registry, "list_records", lambda: records)
    monkeypatch.setattr(fleet.home.registry, "get_current_version", lambda: 1)
    monkeypatch.setattr(fleet.home.registry, "get_file_error", lambda version: None)
    fleet.server.status.set_state("failed", f"drone: {MARKUP}", f"`{MARKUP}`")
    fleet.home.audit.record_event("drone", "said", MARKUP)
    open_console(fleet.home)
    expect(page.locator("#training dd")).to_have_text([f"Drone: {MARKUP}.", f"{MARKUP}."])
    page.get_by_role("link", name="Models").click()
    expect(page.locator("#scores")).to_contain_text("No scores")
    click_button(page, "Model 3")
    expect(page.locator("#scores")).to_contain_text(re.compile("78% ± 9.*include noise.*roof78%"))
    click_button(page, "Model 2")
    expect(page.locator("#version-2")).to_contain_text("Held back")
    rows = page.locator(".confusion").first.locator("tbody th")
    expect(rows).to_have_count(40)
    assert (rows.first.inner_text(), rows.last.inner_text()) == (MARKUP, "object 48")
    expect(page.locator("#scores")).to_contain_text("No images were held out")
    expect(page.locator("#model-curves")).to_contain_text(MARKUP)
    assert_no_overflow(page)
    page.get_by_role("link", name="Activity").click()
    expect(page.locator("#events")).to_contain_text(MARKUP)
    expect(page.locator("img")).to_have_count(0)


def test_console_command_requires_token_and_stops_cleanly(exit_stack, tmp_path):
    fleet = exit_stack.enter_context(StubFleet(tmp_path, 1))
    command = [sys.executable, "-m", "skymend", "server", "console", "--no-browser", "--home", fleet.home.directory]
    process = exit_stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    exit_stack.callback(process.kill)
    address = urlsplit(process.stdout.readline().strip())
    assert address.hostname == "127.0.0.1"

    def send_request(path, body=None, query=address.query, **headers):
        connection = HTTPConnection(address.netloc)
        exit_stack.callback(connection.close)
        headers["Content-Type"] = "application/json"
        connection.request("POST" if body else "GET", f"{path}?{query}", body and json.dumps(body), headers)
        response = connection.getresponse()
        return response.status, json.load(response)

    revocation = {"name": "d000", "fingerprint": fleet.home.members.get_active_fingerprints()["d000"]}
    assert send_request("/api/state", query="")[0] == 401
    assert send_request("/api/revoke", revocation, query="")[0] == 401
    assert send_request("/api/revoke", revocation, Origin="http://other.invalid")[0] == 403
    assert send_request("/api/revoke", revocation, Host="other.invalid")[0] == 403
    assert list(fleet.home.members.get_active_fingerprints()) == ["d000"]
    assert [send_request("/api/rollback", {"version": version})[0] for version in (0, 2**40, "x", 7)] == [
        422,
        422,
        422,
        400,
    ]
    assert "no model 7" in send_request("/api/models/7")[1]["detail"]
    state = send_request("/api/state")[1]
    assert {"now", "edition", "models", "training"} <= state.keys()
    assert state["models"] == []
    assert (
        "models"
        not in send_request("/api/state", query=f"{address.query}&edition={state['edition'].replace(' ', '+')}")[1]
    )
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 0


def test_console_rejects_directory_without_server(tmp_path):
    with raises_error("server_not_initialized", tmp_path, error_type=InputError), console(tmp_path):
        pass
