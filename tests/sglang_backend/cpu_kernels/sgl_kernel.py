"""SGLang imports its CPU kernels, of which no build is published. A Llama model calls none."""


def __getattr__(name):
    if not name.endswith("_cpu"):
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name} needs a real build of the CPU kernels")

    return missing
