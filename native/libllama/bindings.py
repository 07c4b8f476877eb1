"""The structs, constants and functions of llama.cpp that Tapster uses.

A test holds all of this against the pinned headers. Objects that only C looks into are plain
addresses, and enums are ints.
"""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_float,
    c_int,
    c_int8,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any

GGML_BACKEND_DEVICE_TYPE_CPU = 0
GGML_BACKEND_DEVICE_TYPE_GPU = 1
GGML_BACKEND_DEVICE_TYPE_IGPU = 2
GGML_LOG_LEVEL_DEBUG = 1
GGML_LOG_LEVEL_ERROR = 4
GGML_TYPE_I32 = 26
LLAMA_CONTEXT_TYPE_MTP = 1
LLAMA_PROCESS_TYPE_DECODE = 1
LLAMA_ROPE_TYPE_NONE = -1
LLAMA_ROPE_TYPE_NORM = 0
LLAMA_ROPE_TYPE_NEOX = 2
LLAMA_VOCAB_TYPE_BPE = 2
LLAMA_VOCAB_TYPE_WPM = 3
LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY = 1
MTMD_INPUT_CHUNK_TYPE_TEXT = 0
# By the prefix of their names in C.
ENUMS = {
    "GGML_TYPE": {
        "f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "iq4_nl": 20,
        "bf16": 30,
    },
    "LLAMA_FLASH_ATTN_TYPE": {"auto": -1, "disabled": 0, "enabled": 1},
    "LLAMA_KV_OVERRIDE_TYPE": {"int": 0, "float": 1, "bool": 2, "str": 3},
    "LLAMA_LOAD_MODE": {"auto": -1, "none": 0, "mlock": 2, "mmap_mlock": 3},
    "LLAMA_POOLING_TYPE": {"unspecified": -1, "none": 0, "mean": 1, "cls": 2, "last": 3, "rank": 4},
    "LLAMA_ROPE_SCALING_TYPE": {"unspecified": -1, "none": 0, "linear": 1, "yarn": 2},
    "LLAMA_SPLIT_MODE": {"none": 0, "layer": 1, "row": 2, "tensor": 3},
}  # fmt: skip

ggml_abort_callback = CFUNCTYPE(c_bool, c_void_p)
ggml_log_callback = CFUNCTYPE(None, c_int, c_char_p, c_void_p)
llama_progress_callback = CFUNCTYPE(c_bool, c_float, c_void_p)
# Looked up through the RPC back end, which may be a module of its own.
ggml_backend_rpc_add_server = CFUNCTYPE(c_void_p, c_char_p)
ggml_backend_rpc_start_server = CFUNCTYPE(None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p)


class ggml_init_params(Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class gguf_init_params(Structure):
    _fields_ = (("no_alloc", c_bool), ("ctx", c_void_p))


class ggml_type_traits(Structure):
    _fields_ = (
        ("type_name", c_char_p),
        ("blck_size", c_int64),
        ("blck_size_interleave", c_int64),
        ("type_size", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
        ("from_float_ref", c_void_p),
    )


class llama_token_data(Structure):
    _fields_ = (("id", c_int32), ("logit", c_float), ("p", c_float))


class llama_token_data_array(Structure):
    _fields_ = (
        ("data", POINTER(llama_token_data)),
        ("size", c_size_t),
        ("selected", c_int64),
        ("sorted", c_bool),
    )


class llama_batch(Structure):
    _fields_ = (
        ("n_tokens", c_int32),
        ("token", POINTER(c_int32)),
        ("embd", POINTER(c_float)),
        ("pos", POINTER(c_int32)),
        ("n_seq_id", POINTER(c_int32)),
        ("seq_id", POINTER(POINTER(c_int32))),
        ("logits", POINTER(c_int8)),
    )


class llama_embd(Structure):
    _fields_ = (("data", POINTER(c_float)), ("n_rows", c_size_t), ("n_embd", c_size_t))


class llama_model_tensor_buft_override(Structure):
    _fields_ = (("pattern", c_char_p), ("buft", c_void_p))


class llama_model_params(Structure):
    _fields_ = (
        ("devices", POINTER(c_void_p)),
        ("tensor_buft_overrides", POINTER(llama_model_tensor_buft_override)),
        ("n_gpu_layers", c_int32),
        ("split_mode", c_int),
        ("load_mode", c_int),
        ("lazy_mode", c_int),
        ("main_gpu", c_int32),
        ("tensor_split", POINTER(c_float)),
        ("progress_callback", llama_progress_callback),
        ("progress_callback_user_data", c_void_p),
        ("kv_overrides", c_char_p),
        ("vocab_only", c_bool),
        ("check_tensors", c_bool),
        ("use_extra_bufts", c_bool),
        ("no_host", c_bool),
        ("no_alloc", c_bool),
        ("load_mtp", c_bool),
    )


class llama_context_params(Structure):
    _fields_ = (
        ("n_ctx", c_uint32),
        ("n_batch", c_uint32),
        ("n_ubatch", c_uint32),
        ("n_seq_max", c_uint32),
        ("n_rs_seq", c_uint32),
        ("n_outputs_max", c_uint32),
        ("n_outputs_max_per_seq", c_uint32),
        ("n_threads", c_int32),
        ("n_threads_batch", c_int32),
        ("ctx_type", c_int),
        ("rope_scaling_type", c_int),
        ("pooling_type", c_int),
        ("attention_type", c_int),
        ("flash_attn_type", c_int),
        ("rope_freq_base", c_float),
        ("rope_freq_scale", c_float),
        ("yarn_ext_factor", c_float),
        ("yarn_attn_factor", c_float),
        ("yarn_beta_fast", c_float),
        ("yarn_beta_slow", c_float),
        ("yarn_orig_ctx", c_uint32),
        ("cb_eval", c_void_p),
        ("cb_eval_user_data", c_void_p),
        ("type_k", c_int),
        ("type_v", c_int),
        ("moe_cache_size", c_size_t),
        ("moe_cache_cpu_share", c_float),
        ("abort_callback", c_void_p),
        ("abort_callback_data", c_void_p),
        ("embeddings", c_bool),
        ("offload_kqv", c_bool),
        ("no_perf", c_bool),
        ("op_offload", c_bool),
        ("swa_full", c_bool),
        ("kv_unified", c_bool),
        ("samplers", c_void_p),
        ("n_samplers", c_size_t),
        ("ctx_other", c_void_p),
    )


class llama_sampler_chain_params(Structure):
    _fields_ = (("no_perf", c_bool),)


class mtmd_context_params(Structure):
    _fields_ = (
        ("use_gpu", c_bool),
        ("device", c_void_p),
        ("print_timings", c_bool),
        ("n_threads", c_int),
        ("image_marker", c_char_p),
        ("media_marker", c_char_p),
        ("flash_attn_type", c_int),
        ("warmup", c_bool),
        ("image_min_tokens", c_int),
        ("image_max_tokens", c_int),
        ("cb_eval", c_void_p),
        ("cb_eval_user_data", c_void_p),
        ("batch_max_tokens", c_int32),
        ("progress_callback", c_void_p),
        ("progress_callback_user_data", c_void_p),
    )


class mtmd_input_part(Structure):
    _fields_ = (("text", c_void_p), ("bitmap", c_void_p))


class mtmd_decoder_pos(Structure):
    _fields_ = (("t", c_uint32), ("x", c_uint32), ("y", c_uint32), ("z", c_uint32))


# Each function's result, and then its arguments.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    # The library and its devices
    "ggml_commit": (c_char_p,),
    "ggml_backend_register": (None, c_void_p),
    "ggml_backend_load_all_from_path": (None, c_char_p),
    "ggml_backend_reg_dev_count": (c_size_t, c_void_p),
    "ggml_backend_reg_dev_get": (c_void_p, c_void_p, c_size_t),
    "ggml_backend_reg_by_name": (c_void_p, c_char_p),
    "ggml_backend_reg_name": (c_char_p, c_void_p),
    "ggml_backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "ggml_backend_dev_count": (c_size_t,),
    "ggml_backend_dev_get": (c_void_p, c_size_t),
    "ggml_backend_dev_by_type": (c_void_p, c_int),
    "ggml_backend_dev_type": (c_int, c_void_p),
    "ggml_backend_dev_name": (c_char_p, c_void_p),
    "ggml_backend_dev_description": (c_char_p, c_void_p),
    "ggml_backend_dev_memory": (None, c_void_p, c_void_p, c_void_p),
    "ggml_backend_dev_backend_reg": (c_void_p, c_void_p),
    "ggml_backend_dev_buffer_type": (c_void_p, c_void_p),
    "ggml_backend_buft_name": (c_char_p, c_void_p),
    "ggml_backend_buft_is_host": (c_bool, c_void_p),
    "ggml_backend_buft_get_device": (c_void_p, c_void_p),
    "llama_version": (c_char_p,),
    "llama_backend_init": (None,),
    "llama_log_set": (None, ggml_log_callback, c_void_p),
    "llama_max_devices": (c_size_t,),
    # For turning saved keys
    "ggml_init": (c_void_p, ggml_init_params),
    "ggml_new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "ggml_new_graph": (c_void_p, c_void_p),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_backend_dev_init": (c_void_p, c_void_p, c_char_p),
    "ggml_backend_graph_compute": (c_int, c_void_p, c_void_p),
    "ggml_free": (None, c_void_p),
    "ggml_backend_free": (None, c_void_p),
    "ggml_backend_buffer_free": (None, c_void_p),
    "ggml_backend_cpu_buffer_from_ptr": (c_void_p, c_void_p, c_size_t),
    "ggml_backend_tensor_alloc": (c_int, c_void_p, c_void_p, c_void_p),
    "ggml_rope_ext": (c_void_p, *[c_void_p] * 4, *[c_int] * 3, *[c_float] * 6),
    "ggml_get_type_traits": (POINTER(ggml_type_traits), c_int),
    "ggml_quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, *[c_int64] * 3, c_void_p),
    # Models
    "llama_model_default_params": (llama_model_params,),
    "llama_model_load_from_file": (c_void_p, c_char_p, llama_model_params),
    "llama_model_free": (None, c_void_p),
    "llama_model_meta_val_str": (c_int32, c_void_p, c_char_p, c_void_p, c_size_t),
    "llama_model_n_params": (c_uint64, c_void_p),
    "llama_model_n_swa": (c_int32, c_void_p),
    "llama_model_rope_type": (c_int, c_void_p),
    "llama_model_has_encoder": (c_bool, c_void_p),
    "llama_model_is_diffusion": (c_bool, c_void_p),
    "llama_model_is_hybrid": (c_bool, c_void_p),
    "llama_model_is_recurrent": (c_bool, c_void_p),
    "llama_model_get_vocab": (c_void_p, c_void_p),
    # LoRA adapters, which are freed with their model
    "llama_adapter_lora_init": (c_void_p, c_void_p, c_char_p),
    "llama_adapter_get_alora_n_invocation_tokens": (c_uint64, c_void_p),
    "llama_set_adapters_lora": (c_int32, c_void_p, c_void_p, c_size_t, c_void_p),
    # Vocabularies
    "llama_vocab_type": (c_int, c_void_p),
    "llama_vocab_n_tokens": (c_int32, c_void_p),
    "llama_vocab_bos": (c_int32, c_void_p),
    "llama_vocab_eos": (c_int32, c_void_p),
    "llama_vocab_get_add_bos": (c_bool, c_void_p),
    "llama_vocab_is_control": (c_bool, c_void_p, c_int32),
    "llama_vocab_is_eog": (c_bool, c_void_p, c_int32),
    "llama_vocab_get_suppress_tokens": (POINTER(c_int32), c_void_p, c_void_p),
    "llama_tokenize": (c_int32, c_void_p, c_char_p, c_int32, c_void_p, c_int32, c_bool, c_bool),
    "llama_token_to_piece": (c_int32, c_void_p, c_int32, c_void_p, c_int32, c_int32, c_bool),
    # Contexts
    "llama_context_default_params": (llama_context_params,),
    "llama_init_from_model": (c_void_p, c_void_p, llama_context_params),
    "llama_free": (None, c_void_p),
    "llama_n_ctx": (c_uint32, c_void_p),
    "llama_n_batch": (c_uint32, c_void_p),
    "llama_decode": (c_int32, c_void_p, llama_batch),
    "llama_set_causal_attn": (None, c_void_p, c_bool),
    "llama_synchronize": (None, c_void_p),
    "llama_set_abort_callback": (None, c_void_p, ggml_abort_callback, c_void_p),
    "llama_get_logits_ith": (POINTER(c_float), c_void_p, c_int32),
    "llama_get_memory": (c_void_p, c_void_p),
    "llama_memory_can_shift": (c_bool, c_void_p),
    "llama_memory_clear": (None, c_void_p, c_bool),
    "llama_memory_seq_add": (None, c_void_p, c_int32, c_int32, c_int32, c_int32),
    "llama_memory_seq_cp": (None, c_void_p, c_int32, c_int32, c_int32, c_int32),
    "llama_memory_seq_rm": (c_bool, c_void_p, c_int32, c_int32, c_int32),
    "llama_memory_seq_pos_min": (c_int32, c_void_p, c_int32),
    "llama_memory_seq_pos_max": (c_int32, c_void_p, c_int32),
    "llama_state_seq_get_size_ext": (c_size_t, c_void_p, c_int32, c_uint32),
    "llama_state_seq_get_data_ext": (c_size_t, c_void_p, c_void_p, c_size_t, c_int32, c_uint32),
    "llama_state_seq_set_data_ext": (c_size_t, c_void_p, c_void_p, c_size_t, c_int32, c_uint32),
    # Embeddings
    "gguf_init_from_file": (c_void_p, c_char_p, gguf_init_params),
    "gguf_find_tensor": (c_int64, c_void_p, c_char_p),
    "gguf_free": (None, c_void_p),
    "llama_model_n_embd_inp": (c_int32, c_void_p),
    "llama_model_n_embd_out": (c_int32, c_void_p),
    "llama_vocab_sep": (c_int32, c_void_p),
    "llama_vocab_get_add_eos": (c_bool, c_void_p),
    "llama_vocab_get_add_sep": (c_bool, c_void_p),
    "llama_pooling_type": (c_int, c_void_p),
    "llama_get_embeddings_seq": (POINTER(c_float), c_void_p, c_int32),
    # The MTP head
    "llama_set_embeddings_nextn": (None, c_void_p, c_bool, c_bool),
    "llama_get_embeddings_nextn_ith": (POINTER(c_float), c_void_p, c_int32),
    "llama_batch_ext_init": (c_void_p, c_void_p),
    "llama_batch_ext_free": (None, c_void_p),
    "llama_batch_ext_clear": (None, c_void_p),
    "llama_batch_ext_add_token": (c_int32, c_void_p, c_int32, c_int32),
    "llama_batch_ext_set_pos": (c_bool, c_void_p, c_int32, POINTER(c_int32)),
    "llama_batch_ext_set_embd_state": (c_bool, c_void_p, c_int32, llama_embd),
    "llama_batch_ext_set_output_logits": (c_bool, c_void_p, c_int32, c_bool),
    "llama_process": (c_int32, c_void_p, c_int, c_void_p),
    # Samplers
    "llama_sampler_accept": (None, c_void_p, c_int32),
    "llama_sampler_apply": (None, c_void_p, c_void_p),
    "llama_sampler_clone": (c_void_p, c_void_p),
    "llama_sampler_free": (None, c_void_p),
    "llama_sampler_init_adaptive_p": (c_void_p, c_float, c_float, c_uint32),
    "llama_sampler_init_dist": (c_void_p, c_uint32),
    "llama_sampler_init_dry": (
        c_void_p,
        c_void_p,
        c_float,
        c_float,
        c_int32,
        c_int32,
        c_void_p,
        c_size_t,
    ),
    "llama_sampler_init_greedy": (c_void_p,),
    "llama_sampler_init_min_p": (c_void_p, c_float, c_size_t),
    "llama_sampler_init_mirostat": (c_void_p, c_int32, c_uint32, c_float, c_float, c_int32),
    "llama_sampler_init_mirostat_v2": (c_void_p, c_uint32, c_float, c_float),
    "llama_sampler_init_temp_ext": (c_void_p, c_float, c_float, c_float),
    "llama_sampler_init_top_n_sigma": (c_void_p, c_float),
    "llama_sampler_init_typical": (c_void_p, c_float, c_size_t),
    "llama_sampler_init_xtc": (c_void_p, c_float, c_float, c_size_t, c_uint32),
    # Only for comparing our samplers with llama.cpp's
    "llama_sampler_chain_default_params": (llama_sampler_chain_params,),
    "llama_sampler_chain_init": (c_void_p, llama_sampler_chain_params),
    "llama_sampler_chain_add": (None, c_void_p, c_void_p),
    "llama_sampler_init_penalties": (c_void_p, c_int32, c_int32, c_float, c_float, c_float),
    "llama_sampler_init_temp": (c_void_p, c_float),
    "llama_sampler_init_top_k": (c_void_p, c_int32),
    "llama_sampler_init_top_p": (c_void_p, c_float, c_size_t),
}
# Those of libmtmd, which is loaded only for a model that sees pictures.
MTMD_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "mtmd_log_set": (None, ggml_log_callback, c_void_p),
    "mtmd_context_params_default": (mtmd_context_params,),
    "mtmd_init_from_file": (c_void_p, c_char_p, c_void_p, mtmd_context_params),
    "mtmd_free": (None, c_void_p),
    "mtmd_support_vision": (c_bool, c_void_p),
    "mtmd_decode_use_non_causal": (c_bool, c_void_p, c_void_p),
    "mtmd_decode_use_mrope": (c_bool, c_void_p),
    "mtmd_bitmap_init": (c_void_p, c_uint32, c_uint32, c_char_p),
    "mtmd_bitmap_free": (None, c_void_p),
    "mtmd_tokenize_from_parts": (c_int32, c_void_p, c_void_p, c_void_p, c_size_t, c_bool),
    "mtmd_input_chunks_init": (c_void_p,),
    "mtmd_input_chunks_size": (c_size_t, c_void_p),
    "mtmd_input_chunks_get": (c_void_p, c_void_p, c_size_t),
    "mtmd_input_chunks_free": (None, c_void_p),
    "mtmd_input_chunk_get_type": (c_int, c_void_p),
    "mtmd_input_chunk_get_tokens_text": (POINTER(c_int32), c_void_p, c_void_p),
    "mtmd_input_chunk_get_tokens_image": (c_void_p, c_void_p),
    "mtmd_input_chunk_get_n_tokens": (c_size_t, c_void_p),
    "mtmd_input_chunk_get_n_pos": (c_int32, c_void_p),
    "mtmd_image_tokens_get_decoder_pos": (mtmd_decoder_pos, c_void_p, c_int32, c_size_t),
    "mtmd_encode_chunk": (c_int32, c_void_p, c_void_p),
    "mtmd_get_output_embd": (POINTER(c_float), c_void_p),
}
