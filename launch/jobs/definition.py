"""A shardrec command as a TorchX job, in which each replica runs `shardrec.launch.node`."""

import inspect
import os
import random
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from torchx import specs

from shardrec.launch.jobs import kubernetes, slurm
from shardrec.launch.jobs.options import JobOptions
from shardrec.models.errors import UserError
from shardrec.trainer.io.addresses import refuse_credentials

Component = Callable[..., specs.AppDef]


def with_options(component: Component) -> Component:
    """Shows TorchX the fields of `JobOptions`, which it looks for in a component's signature and docstring."""
    signature = inspect.signature(component)
    parameters = [signature.parameters["arguments"], *inspect.signature(JobOptions).parameters.values()]
    component.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    component.__doc__ = f"{component.__doc__}\n\n{inspect.getdoc(JobOptions)}"
    return component


def job(command: str, arguments: Sequence[str], given: Mapping[str, Any]) -> specs.AppDef:
    with _refusing():
        options = JobOptions(**given)
        for argument in arguments:
            refuse_credentials(argument)
        port = options.port or random.SystemRandom().randrange(20_000, 30_000)
        role = _Role(
            name=command,
            image=options.image or "",
            entrypoint="bash",
            args=_node_command([command, *arguments], options, port),
            num_replicas=options.shape()[0],
            resource=options.resource(),
            max_retries=options.max_retries,
            retry_policy=specs.RetryPolicy.APPLICATION,
            port_map={"rendezvous": port},
            mounts=options.volumes(),
            options=options,
            arguments=list(arguments),
        )
    return specs.AppDef(options.name or "shardrec", [role])


@dataclass
class _Role(specs.Role):
    """A component does not know its scheduler. TorchX shows it the scheduler's request just before submitting."""

    options: JobOptions = field(default_factory=JobOptions)
    arguments: list[str] = field(default_factory=list)

    def pre_proc(self, scheduler: str, dryrun_info: specs.AppDryRunInfo) -> specs.AppDryRunInfo:
        from shardrec.launch.jobs.preflight import check_command  # TorchX imports this module for any component.

        with _refusing():
            self.options.refuse_ignored(scheduler)
            if scheduler == "slurm":
                dryrun_info.request = slurm.adapt(dryrun_info.request, self.options)
            elif scheduler == "kubernetes":
                kubernetes.adapt(dryrun_info.request.resource["spec"], self.options)
            check_command(self.name, self.arguments, scheduler, self.options)
        return dryrun_info


def _node_command(command: Sequence[str], options: JobOptions, port: int) -> list[str]:
    """The arguments of bash."""
    (nodes, ranks), resource = options.shape(), options.resource()
    numbers = {"nodes": nodes, "ranks": ranks, "cpus": resource.cpu, "gpus": max(0, resource.gpu), "port": port}
    numbers |= {"grace": options.grace, "retries": options.max_retries}
    words = [f"--{key}={value}" for key, value in numbers.items()]
    words += [f"--node={specs.macros.replica_id}", f"--host-variable={specs.macros.rank0_env}"]
    words += [f"--env={_escape(f'{key}={value}')}" for key, value in (options.env or {}).items()]
    # The submitter's Python where the node has it, as on this machine or a shared disk, and otherwise the image's.
    script = f'python={shlex.quote(sys.executable)}; [ -x "$python" ] || python=python3; '
    script += 'exec "$python" -P -m shardrec.launch.node "$@"'
    return ["-c", script.replace("$", "$$"), "shardrec", *words, "--", *map(_escape, command)]


def _escape(word: str) -> str:
    """TorchX, Slurm's script and Kubernetes each expand `$` by rules of their own. None of them reads %24."""
    return quote(os.fsencode(word), safe="/=,:[]*@+")


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise SystemExit(f"error: {error}") from None  # TorchX would print a traceback for anything else.
