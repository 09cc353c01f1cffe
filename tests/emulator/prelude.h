// Precedes every kernel's source, precompiled: the twins, and the means to call a kernel of any signature.
#include <stdio.h>

#include <type_traits>
#include <utility>

#include "cuda_twin.h"
#include "ptx_twin.h"

namespace twin {

// Prints NumPy's kind and size of a value; a pointer's are those of its target, after `*` or `const*`.
template <class T> void print_type() {
    if constexpr (std::is_pointer_v<T>) {
        using Target = std::remove_pointer_t<T>;
        printf(std::is_const_v<Target> ? "const*" : "*");
        print_type<std::remove_cv_t<Target>>();
    } else if constexpr (std::is_void_v<T>) {
        printf("V0 ");
    } else {
        const bool is_float = std::is_floating_point_v<T> || std::is_same_v<T, __half>;
        const char integer = std::is_same_v<T, bool> ? 'b' : std::is_signed_v<T> ? 'i' : 'u';
        printf("%c%zu ", is_float ? 'f' : std::is_integral_v<T> ? integer : 'V', sizeof(T));
    }
}

template <class... Parameters> void print_signature(void (*)(Parameters...)) { (print_type<Parameters>(), ...); }

template <class... Parameters, size_t... I>
void call(void (*kernel)(Parameters...), void** args, std::index_sequence<I...>) {
    kernel(*static_cast<Parameters*>(args[I])...);
}

template <class... Parameters> void call(void (*kernel)(Parameters...), void** args) {
    call(kernel, args, std::index_sequence_for<Parameters...>());
}

}  // namespace twin

#define EXPORT_KERNEL(...)                                                      \
    extern "C" void print_signature() { twin::print_signature(&__VA_ARGS__); }  \
    extern "C" void call_kernel(void** args) { twin::call(&__VA_ARGS__, args); }
