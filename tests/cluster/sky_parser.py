"""For SkyPilot's own Python. Says what it makes of the commands on stdin, and sends none."""

import json
import sys
from unittest import mock


def stay_offline(event, _):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        raise RuntimeError("SkyPilot must not use the network here.")


sys.addaudithook(stay_offline)

from sky.client.cli import command  # noqa: E402
from sky.utils import dag_utils  # noqa: E402


class Submitted(BaseException):
    pass


def submit(dag, *_, **__):
    raise Submitted(dag_utils.dump_dag_to_yaml_str(dag))


def understood(words):
    _, group, name, *rest = words
    verb = command.cli.commands[group].commands[name]
    context = verb.make_context(name, rest)
    if name != "launch":
        return context.params
    try:
        with mock.patch.object(command.managed_jobs, "launch", submit):
            verb.invoke(context)
    except Submitted as sent:  # As its server would read it.
        [task] = dag_utils.load_chain_dag_from_yaml_str(sent.args[0]).tasks
    task.validate_name()
    [resources] = task.resources
    facts = ("accelerators", "accelerator_args", "region", "zone", "use_spot", "job_recovery")
    return {fact: getattr(resources, fact) for fact in (*facts, "disk_size")} | {
        "cloud": resources.cloud and str(resources.cloud),
        "secrets": {name: value.get_secret_value() for name, value in task.secrets.items()},
        **{fact: getattr(task, fact) for fact in ("name", "num_nodes", "run", "metadata")},
    }


answer = {
    "commands": [understood(words) for words in json.load(sys.stdin)],
    "statuses": {status.value: status.is_terminal() for status in command.ManagedJobStatus},
    "fields": command._VERBOSE_MANAGED_JOB_FIELDS_TO_GET,
}
print(f"\n{json.dumps(answer)}")
