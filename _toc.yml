format: jb-book
root: book/index
parts:
  - caption: Start
    chapters:
      - file: book/setup
      - file: book/which_call
      - file: book/field_map
  - caption: Foundations
    numbered: 1
    chapters:
      - file: book/the_gpu
      - file: book/attention_cost
      - file: book/online_softmax
      - file: book/full_kernel
      - file: book/backward_pass
  - caption: Decoding
    numbered: 1
    chapters:
      - file: book/split_kv
      - file: book/split_count
      - file: book/topk_gather
      - file: book/choosing_blocks
      - file: book/server_caches
      - file: book/real_model
  - caption: Video
    numbered: 1
    chapters:
      - file: book/tile_windows
      - file: book/video_model
  - caption: Prompts and training
    numbered: 1
    chapters:
      - file: book/sparse_prefill
      - file: book/training_router
  - caption: Making it fast and right
    numbered: 1
    chapters:
      - file: book/hopper_limit
      - file: book/testing
  - caption: Reference
    chapters:
      - file: book/api
      - file: book/benchmarks
      - file: book/quality
      - file: book/architecture
      - file: book/glossary
      - file: book/bibliography
