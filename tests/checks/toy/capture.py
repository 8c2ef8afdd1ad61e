from quantcheck._hooks.rpc import hook
from quantcheck._hooks.worker import Worker


@hook
def first_layer(worker: Worker) -> None:
    hooked = worker.hooked

    def store(outputs):
        hooked.store("toy", hooked.per_token(outputs)[0])

    hooked.after("toy", worker.structure.layers["0"], store)
