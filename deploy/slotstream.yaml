# What `ray up` serves. Any option of `slotstream serve` is a key here; the keys that clients
# need are generated on the head node.
host: 0.0.0.0

# With no models listed: BLIP, and whisper-large-v3-turbo on GPUs or whisper-base on CPUs.
# models:
#   - source: openai/whisper-large-v3-turbo
#     replicas: 2
#     slots: 64
#   - source: Salesforce/blip-image-captioning-large
#     name: blip
#     slots: 32

# Each on a node of its own. The first is on the head.
gateways: 1
