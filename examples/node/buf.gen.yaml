version: v2
inputs:
  - directory: ../../protos
    paths:
      - ../../protos/slotstream_protos/v1
plugins:
  - local: protoc-gen-es
    out: gen
    opt: [target=js, import_extension=js]
