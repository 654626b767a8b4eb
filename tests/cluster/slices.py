"""What the tests of a TPU launch share."""

import jaxemb

WAITING, ACTIVE = {"state": "WAITING_FOR_RESOURCES"}, {"state": "ACTIVE"}


def launch(**options):
    return jaxemb.launch("c.toml", on="tpu", **options)


def changes(world):
    """The calls that made or removed something."""
    return [" ".join(call[3:5]) for call in world.calls() if call[4] in ("create", "delete")]


def lose(world, starts, *, node, request=None):
    world.await_starts(starts)
    world.kill()
    if (homes := world.folder / "homes").exists():  # A dying run may still write there.
        homes.rename(world.folder / f"lost-{len(world.calls())}")
    with world.cloud() as cloud:
        cloud["tpu-vm"] = {"s": cloud["tpu-vm"]["s"] | {"state": node}} if node else {}
        queue = cloud["queued-resources"]
        cloud["queued-resources"] = {"s": queue["s"] | {"state": request}} if request else {}
