# repyolo-n with a fourth level at stride 4, for objects of a few pixels.
# Rows are [from, repeats, module, args, label]; see docs/models.md.
nc: 80
activation: ReLU
repconv: qarepvgg
anchors:
  - [4, 5, 6, 11, 12, 8]
  - [12, 16, 19, 36, 40, 28]
  - [36, 75, 76, 55, 72, 146]
  - [142, 110, 192, 243, 459, 401]

backbone:
  - [-1, 1, RepVGG, {widths: [16, 32, 48, 96, 192], depths: [1, 1, 2, 4, 2]}]
  - [0, 1, Select, [8], c3]
  - [0, 1, Select, [16], c4]
  - [0, 1, Select, [32]]

head:
  - [-1, 1, SPPF, [192], t5]
  - [[-1, c4], 1, UpMerge, {width: 48}]
  - [-1, 1, RepConv, [96], t4]
  - [[-1, c3], 1, UpMerge, {width: 32}]
  - [-1, 1, RepConv, [64], p3]
  - [-1, 1, RepConv, [48, 3, 2]]
  - [[-1, t4], 1, Concat, []]
  - [-1, 1, Conv, [96]]
  - [-1, 1, RepConv, [96], p4]
  - [-1, 1, RepConv, [96, 3, 2]]
  - [[-1, t5], 1, Concat, []]
  - [-1, 1, Conv, [192]]
  - [-1, 1, RepConv, [192], p5]
  - [0, 1, Select, [4]]
  - [[p3, -1], 1, UpMerge, {width: 16}]
  - [-1, 1, RepConv, [32], p2]
  - [[p2, p3, p4, p5], 1, IDetect, [nc, anchors]]
