from collections.abc import Callable

COMPILER: str
CUDA_VERSION: str
CUDA_ARCHITECTURES: str

def cpu_backends() -> list[str]: ...
def run_on_threads(task: Callable[[], None], threads: int) -> None: ...
def rows_are_sound(options: tuple[object, ...], rows: object) -> bool: ...
def all_finite(options: tuple[object, ...], tensors: tuple[object, ...]) -> bool: ...

# Each kernel takes the call's options, then the arguments of its reference.
block_topk: Callable[..., None]
gather_rows: Callable[..., None]
scatter_rows: Callable[..., None]
encode4: Callable[..., None]
decode4: Callable[..., None]
micro_adam: Callable[..., None]
encode8: Callable[..., None]
decode8: Callable[..., None]
rule_step: Callable[..., None]
row_dots: Callable[..., None]
push_row: Callable[..., None]
add_rows: Callable[..., None]
descend_rows: Callable[..., None]
slide_factor: Callable[..., None]
packed_matvec: Callable[..., None]
packed_downdate: Callable[..., None]
kalman_update: Callable[..., None]
copy_triangles: Callable[..., None]
patch_gram: Callable[..., None]
eigh: Callable[..., None]
encode_messages: Callable[..., None]
decode_messages: Callable[..., None]
invert: Callable[..., None]
