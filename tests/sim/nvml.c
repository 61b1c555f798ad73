// NVML with one GPU, built against NVIDIA's header. With SIM_FAULT=nvml its driver is of another version.
#include <nvml.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

nvmlReturn_t nvmlInit_v2(void) { return strcmp(getenv("SIM_FAULT") ?: "", "nvml") ? NVML_SUCCESS : NVML_ERROR_LIB_RM_VERSION_MISMATCH; }
const char *nvmlErrorString(nvmlReturn_t result) { return result == NVML_ERROR_LIB_RM_VERSION_MISMATCH ? "version mismatch" : "unknown"; }
nvmlReturn_t nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "580.1"), NVML_SUCCESS; }

// The first is another job's.
nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) { return *count = 2, NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    memset(device, 0, sizeof *device);
    return index ? NVML_SUCCESS : NVML_ERROR_NO_PERMISSION;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *text, unsigned size) { return snprintf(text, size, "Simulated GPU"), NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci) {
    return *pci = (nvmlPciInfo_t){.domain = 0xabc, .bus = 0x1b, .device = 2}, NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) { return memory->total = 80ull << 30, NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetBAR1MemoryInfo(nvmlDevice_t device, nvmlBAR1Memory_t *bar) { return bar->bar1Total = 128ull << 30, NVML_SUCCESS; }
