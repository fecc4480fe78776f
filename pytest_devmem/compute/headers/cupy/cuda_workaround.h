// The few type traits that CuPy's image kernels use. The header of this name in CuPy takes them
// from libcu++, which is seconds of parsing. A source that needs more gets that header instead.
#pragma once

namespace std {

template <class T, T Value>
struct integral_constant {
  static constexpr T value = Value;
};
using true_type = integral_constant<bool, true>;
using false_type = integral_constant<bool, false>;

template <bool Condition, class T = void>
struct enable_if {};
template <class T>
struct enable_if<true, T> {
  using type = T;
};

template <class T>
struct is_floating_point : false_type {};
template <class T>
struct is_floating_point<const T> : is_floating_point<T> {};
template <class T>
struct is_floating_point<volatile T> : is_floating_point<T> {};
template <> struct is_floating_point<float> : true_type {};
template <> struct is_floating_point<double> : true_type {};
template <> struct is_floating_point<long double> : true_type {};

template <class T>
struct is_signed : is_floating_point<T> {};
template <class T>
struct is_signed<const T> : is_signed<T> {};
template <class T>
struct is_signed<volatile T> : is_signed<T> {};
template <> struct is_signed<char> : integral_constant<bool, (char(-1) < 0)> {};
template <> struct is_signed<wchar_t> : integral_constant<bool, (wchar_t(-1) < 0)> {};
template <> struct is_signed<signed char> : true_type {};
template <> struct is_signed<short> : true_type {};
template <> struct is_signed<int> : true_type {};
template <> struct is_signed<long> : true_type {};
template <> struct is_signed<long long> : true_type {};

}  // namespace std
