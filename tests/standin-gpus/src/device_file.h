// A CUDA process holds /dev/nvidia-uvm open, and tools know it by that.
//
// Ours holds a file of that name in the shared folder. Whoever reads the link in /proc under the launcher is given the
// real path. So no root is needed, and /dev is left alone.
#pragma once

void hold_device_file();
