"""What TorchX's Volcano job lacks: retry policies, and the pods' devices, placement and user."""

import re
from typing import Any

from torchx import specs

from shardrec.launch.jobs.options import JobOptions
from shardrec.launch.statuses import MISTAKE
from shardrec.models.errors import UserError

IMAGE_USER = 1000
"""The user and the group in the Dockerfile."""

_KEY = r"((?:[a-z0-9.-]+/)?[A-Za-z0-9](?:[\w.-]*[A-Za-z0-9])?)"
_FORMS = {
    "rdma": (r"([a-z0-9.-]+/[\w.-]+)=([1-9]\d*)", "RESOURCE=COUNT, such as rdma/hca=1"),
    "node_selector": (rf"{_KEY}=([\w.-]*)", "LABEL=VALUE, such as pool=h100"),
    "tolerations": (
        rf"{_KEY}(?:=([\w.-]*))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?",
        "KEY[=VALUE][:EFFECT], such as dedicated=ml:NoSchedule",
    ),
    "user": (r"(\d{1,9})(?::(\d{1,9}))?", "UID[:GID], such as 1000:1000"),
}

_AS_USER = (
    'HOME=`getent passwd {user} | cut -d: -f6`; export HOME="${{HOME:-/}}"; '
    'exec setpriv --reuid={user} --regid={group} --keep-groups --inh-caps=+ipc_lock --ambient-caps=+ipc_lock "$@"'
)
"""Kubernetes gives an added capability to root alone. So the container starts as root, and passes it to the user."""


def adapt(job: dict[str, Any], options: JobOptions) -> None:
    """Changes the job's `spec` in place."""
    if not options.image:
        raise UserError("a Kubernetes job needs --image. The Dockerfile builds one.")
    if options.max_retries:
        job["maxRetry"] = options.max_retries + 1  # Volcano fails the job at the restart that reaches this number.
    for task in job["tasks"]:
        if options.max_retries:  # The first policy that matches decides.
            task["policies"] = [{"exitCode": MISTAKE, "action": "TerminateJob"}, *task["policies"]]
        pod = task["template"].spec
        (container,) = pod.containers
        pod.termination_grace_period_seconds = options.grace
        pod.node_selector |= dict(_parsed("node_selector", options.node_selector))
        pod.tolerations = _tolerations(options)
        container.env_from = [{"secretRef": {"name": secret}} for secret in options.secrets or ()]
        _set_resources(container.resources, options)
        _set_user(pod, container, options)


def _tolerations(options: JobOptions) -> list[dict[str, str]]:
    taints = _parsed("tolerations", options.tolerations)
    if options.resource().gpu > 0:  # The taint by which most clusters keep other pods off their GPU nodes.
        taints.append(("nvidia.com/gpu", None, "NoSchedule"))
    tolerations = [
        {"key": key, "operator": "Exists" if value is None else "Equal", "value": value, "effect": effect}
        for key, value, effect in taints
    ]
    return [{field: text for field, text in toleration.items() if text} for toleration in tolerations]


def _set_resources(resources: Any, options: JobOptions) -> None:
    for amounts in (resources.limits, resources.requests):
        amounts.update(_parsed("rdma", options.rdma))
        if not (options.memMB or options.h):  # TorchX writes M, which is 5% less than the MiB of the default.
            amounts["memory"] = amounts["memory"].removesuffix("M") + "Mi"


def _set_user(pod: Any, container: Any, options: JobOptions) -> None:
    user = group = IMAGE_USER
    security = container.security_context
    if options.user:
        ((uid, gid),) = _parsed("user", [options.user])
        user, group = int(uid), int(gid or uid)
        security.run_as_user, security.run_as_group = user, group
    if any(isinstance(volume, specs.VolumeMount) and not volume.read_only for volume in options.volumes()):
        # A new volume belongs to root. By default Kubernetes would walk all of its files at every start.
        pod.security_context = {"fsGroup": group, "fsGroupChangePolicy": "OnRootMismatch"}
    if options.rdma:  # The devices need pinned memory, far above a container's limit.
        security.capabilities = {"add": ["IPC_LOCK"]}
        security.run_as_user, security.run_as_group = 0, group
        if user:
            container.command = ["bash", "-c", _AS_USER.format(user=user, group=group), "as-user", *container.command]


def _parsed(option: str, words: list[str] | None) -> list[tuple[Any, ...]]:
    pattern, form = _FORMS[option]
    found = []
    for word in words or ():
        if not (match := re.fullmatch(pattern, word, re.ASCII)):
            raise UserError(f'--{option} takes {form}, and not "{word}".')
        found.append(match.groups())
    return found
