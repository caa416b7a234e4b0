import numpy as np


def computed(runtime, graph, *arguments):
    uploads = (runtime.upload(node, np.asarray(x)) for node, x in zip(graph.inputs, arguments, strict=True))
    return [runtime.read(y) for y in runtime.compile(graph)(*uploads)]
