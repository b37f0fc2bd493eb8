"""A simulated fleet, and a real server with its drones on loopback."""

import secrets
import shutil
import time

import skymend
from benchmarks.suite.cases import Call, Command, Page
from benchmarks.suite.inputs import cached_input, per_case_input, shared_input
from skymend.simulation.dealing import partition_dirichlet
from skymend.simulation.loopback import LoopbackFleet
from skymend_client.state.home import DroneHome
from skymend_client.training.dataset import scan
from skymend_server.state.home import ServerHome
from tests.support.superlink import run_superlink

_SERVER_START = Command("server start --home $home", ready_pattern="server started")
_DRONE_RUN = Command("drone run --home $drone", ready_pattern="connected to")
_CONSOLE = Command("server console --no-browser --home $server", ready_pattern="^http")


@cached_input((1000, "events"))
def make_history(inputs, path):
    """Three drones after one run. At the small size the records are padded to 3 models, 10 names and 1,000 events."""
    recipe = skymend.Recipe.preset("fast")
    partitions = partition_dirichlet(scan([inputs["labelled"]]), 3, skew=100)
    with LoopbackFleet(path, partitions, recipe, automatic=False, settle_s=0) as fleet:
        fleet.server.run_training()
        home = fleet.server.home
        for number in range(10 * inputs.scale - len(partitions)):
            skymend.Operator(home.directory).invite(f"spare-{number}")
    first_record = home.registry.get_record(1)
    model = skymend.Model.load(home.registry.get_model_path(1))
    for version in range(2, 3 * inputs.scale + 1):
        home.registry.add_model(model, first_record.model_copy(update={"version": version, "parent": version - 1}))
    ledger = DroneHome(path / "drones" / "drone-1").ledger
    for number in range(1000 * inputs.scale):
        home.audit.record_event("drone-1", "connected")
        ledger.record_message("upload", b"", "generated", run_id=str(number // 300), step=str(number % 20))


@per_case_input("history")
def make_home(inputs, path):
    """The directory of a stopped server."""
    return shutil.copytree(inputs["history"], path) / "server"


@shared_input("history")
def make_server(inputs, path):
    home = inputs["home"]
    inputs.start_service(_SERVER_START, is_shared=True, home=home)
    for drone_home in (home.parent / "drones").iterdir():
        skymend.Drone(drone_home).configure(address=ServerHome(home).get_local_address())
    return home


@shared_input("history")
def make_drone(inputs, path):
    """The directory of a stopped drone of `server`."""
    return inputs["server"].parent / "drones" / "drone-1"


@shared_input("labelled")
def make_fleet(inputs, path):
    """`server`, once its three drones have read their images."""
    for drone_home in inputs["drone"].parent.iterdir():
        inputs.start_service(_DRONE_RUN, is_shared=True, drone=drone_home)
    for _ in range(600):
        drones = skymend.Operator(inputs["server"]).status()["drones"]
        if sum(drone["state"] == "ready" for drone in drones) == 3:
            return inputs["server"]
        time.sleep(0.5)
    raise TimeoutError("the drones never became ready")


@per_case_input()
def make_name(inputs, path):
    return f"new-{secrets.token_hex(4)}"


@per_case_input("history")
def make_invitation(inputs, path):
    path.write_text(skymend.Operator(inputs["server"]).invite(inputs["name"]))


@per_case_input("history")
def make_joined_drone(inputs, path):
    skymend.Drone(path).join(inputs["invitation"])


@per_case_input("history")
def make_member(inputs, path):
    return skymend.Drone(path).join(inputs["invitation"]).name


@per_case_input("history")
def make_console_url(inputs, path):
    return inputs.start_service(_CONSOLE)


@per_case_input("history")
def make_own_server(inputs, path):
    """The directory of a running server that a case may change for good."""
    home = inputs["home"]
    inputs.start_service(_SERVER_START, home=home)
    return home


@per_case_input("labelled")
def make_training_fleet(inputs, path):
    """`fleet`, just after a run was requested."""
    skymend.Operator(inputs["fleet"]).train()
    return inputs["fleet"]


@per_case_input()
def make_superlink(inputs, path):
    path.mkdir()
    return inputs.enter_case_context(run_superlink(path)).address


CASES = [
    Command("simulate $labelled --drones 3 --skew 100 --out $out"),
    Call("skymend.simulate($labelled, $out, drones=3, skew=100)"),
    Command("deal $labelled --drones 3 --address 127.0.0.1:0 --out $out"),
    Call("skymend.prepare_fleet($labelled, $out, drones=3, address='127.0.0.1:0')"),
    Command("server init --address 127.0.0.1:0 --home $out"),
    Call("skymend.init_server($out, '127.0.0.1:0')"),
    _SERVER_START,
    Call("skymend.run_server($home)", ready_pattern=_SERVER_START.ready_pattern),
    Command("server status --home $server"),
    Call("skymend.Operator($server).status()"),
    Command("server models --home $server"),
    Call("skymend.Operator($server).models()"),
    Command("server audit --limit 100000 --home $server"),
    Call("skymend.Operator($server).audit(100000)"),
    Command("server health --home $server"),
    Call("skymend.Operator($server).check_health()"),
    Command("server export --out $out --home $server"),
    Call("skymend.Operator($server).export($out)"),
    Command("server rollback 2 --home $server"),
    Call("skymend.Operator($server).rollback(1)"),
    Command("server batches --home $server"),
    Call("skymend.Operator($server).list_batches()"),
    Command("server accept 1 --home $server"),
    Call("skymend.Operator($server).accept_batch(1)"),
    Command("server drop 1 --home $own_server"),
    Call("skymend.Operator($own_server).drop_batch(1)"),
    Command("server objects --home $server"),
    Call("skymend.Operator($server).list_objects()"),
    Call("skymend.Operator($home).add_object('fence')"),
    Command("server upgrade --home $server"),
    Command("server enrol $name --home $server"),
    Call("skymend.Operator($server).invite($name)"),
    Command("server revoke $member --home $server"),
    Call("skymend.Operator($server).revoke($member)"),
    _CONSOLE,
    Call("with skymend.console($server): pass"),
    Page("$console_url", "#drones tr", name="Page: console"),
    Command("drone join $invitation --home $out"),
    Call("skymend.Drone($out).join($invitation)"),
    Command("drone leave --home $joined_drone"),
    Call("skymend.Drone($joined_drone).leave()"),
    Command("drone configure --threads 1 --home $drone"),
    Call("skymend.Drone($drone).configure(threads=1)"),
    Command("drone pause --home $joined_drone"),
    Command("drone resume --home $joined_drone"),
    Command("drone status --home $drone"),
    Call("skymend.Drone($drone).status()"),
    Call("skymend.Drone($drone).ping()"),
    Command("drone sent --all --home $drone"),
    Call("skymend.Drone($drone).sent()"),
    Command("doctor --drone-home $drone --server-home $server"),
    Call("assert skymend.doctor(drone_home=$drone, server_home=$server).ok"),
    Command("drone supernode --superlink $superlink --insecure --home $drone", ready_pattern="connected to"),
    _DRONE_RUN,
    Call("skymend.Drone($drone).run()", ready_pattern=_DRONE_RUN.ready_pattern),
    Command("server train --home $fleet"),
    Call("skymend.train_fleet(skymend.Operator($fleet))"),
    Command("server cancel --home $training_fleet"),
    Call("skymend.Operator($training_fleet).cancel_run()"),
    Call("skymend.Operator($fleet).train()"),
]
