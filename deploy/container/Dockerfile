# From the root of the checkout:
#
#   docker build -f deploy/container/Dockerfile -t slotstream .
#   docker build -f deploy/container/Dockerfile -t slotstream:cuda --build-arg DEVICE=cuda .
#
# torch's CUDA wheels bring their own libraries, so both images start from plain Debian.
FROM debian:bookworm-slim

ARG DEVICE=cpu
# 1 keeps g++ in the CPU image, which then also compiles the decoder's step for its processor.
ARG KEEP_COMPILER=0
RUN --mount=type=bind,target=/source \
    DEVICE=$DEVICE KEEP_COMPILER=$KEEP_COMPILER bash /source/deploy/container/install.sh

# Child processes need neither Ray's memory nor /dev/shm.
ENV PATH=/opt/slotstream/bin:/usr/bin:/bin \
    HF_HOME=/var/lib/slotstream/models \
    XDG_CACHE_HOME=/var/lib/slotstream/compiled \
    SLOTSTREAM_HOST=0.0.0.0 \
    SLOTSTREAM_EXECUTOR=process \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

USER 10001:10001
VOLUME /var/lib/slotstream
EXPOSE 50051 8000
# The first start downloads the models.
HEALTHCHECK --start-period=15m --interval=15s --timeout=5s CMD ["slotstream-ready"]
ENTRYPOINT ["slotstream"]
CMD ["serve"]
