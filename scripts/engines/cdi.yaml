# Two stand-in GPUs, named as `nvidia-ctk cdi generate` names them. Each sets a variable in place of adding a device.
cdiVersion: 0.5.0
kind: nvidia.com/gpu
devices:
  - name: GPU-0000aaaa-bbbb-cccc-dddd-eeeeeeeeeeee
    containerEdits: {env: [CDI_GPU_0=yes]}
  - name: GPU-1111aaaa-bbbb-cccc-dddd-eeeeeeeeeeee
    containerEdits: {env: [CDI_GPU_1=yes]}
  - name: all
    containerEdits: {env: [CDI_GPU_0=yes, CDI_GPU_1=yes]}
